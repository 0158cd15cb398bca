import pytest
import torch
import torch_npu  # noqa: F401
from torch.utils._pytree import tree_leaves

from foothill.graph import capture
from foothill.graph.composition import lower_composition
from foothill.runtime.replay import Replay
from foothill.runtime.tape import KernelCall, TapeBuilder, View


@pytest.fixture
def tapes(monkeypatch):
    """Every tape that torch.compile captures during the test."""
    made = []

    def replay(tape, *args, **kwargs):
        made.append(tape)
        return Replay(tape, *args, **kwargs)

    monkeypatch.setattr(capture, "Replay", replay)
    torch._dynamo.reset()
    return made


@pytest.fixture
def fuse():
    """Runs a function of CPU tensors through the fuser alone, without Dynamo. Gives its results and its steps."""

    def run(function, *tensors):
        builder = TapeBuilder()
        views = [builder.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
        outputs = tree_leaves(lower_composition(builder, function, views, {}))
        assert all(isinstance(output, View) for output in outputs)
        steps = [
            step.name if isinstance(step, KernelCall) else str(getattr(step, "op", "derive")) for step in builder.steps
        ]
        return Replay(builder.finish(outputs), "cpu")(*tensors), steps

    return run
