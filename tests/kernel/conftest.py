import pytest
import torch

from foothill.runtime.replay import Replay
from foothill.runtime.tape import TapeBuilder


def _run(kernel, *args, **constants):
    tape = TapeBuilder()
    views = [tape.input(a.dtype, a.shape, a.stride()) if isinstance(a, torch.Tensor) else a for a in args]
    kernel.launch(tape, *views, **constants)
    Replay(tape.finish([]), torch.device("cpu"))(*(a for a in args if isinstance(a, torch.Tensor)))


@pytest.fixture
def run():
    """Launch a kernel on CPU tensors."""
    return _run
