"""These tests need the CUDA backing: `make test-gpu` runs them on a GPU, and `make test-triton` on mock_gpu.py."""

import pytest
import torch

from foothill.runtime import backing, cuda_graphs

collect_ignore_glob = [] if backing.is_gpu() else ["test_*.py"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def replays(monkeypatch):
    """How often each CUDA graph that the test captures has been replayed."""
    counts, capture = [], cuda_graphs.capture

    def counting(work, gpu):
        replay, number = capture(work, gpu), len(counts)
        counts.append(0)

        def counted():
            counts[number] += 1
            replay()

        return counted

    monkeypatch.setattr(cuda_graphs, "capture", counting)
    torch._dynamo.reset()
    return counts
