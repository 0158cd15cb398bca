import pytest
import torch

from foothill.kernel import ir
from foothill.kernel import language as tl
from foothill.kernel.interpreter import NEVER_WRITTEN, Interpreter
from foothill.kernel.llvm.compiler import passes
from foothill.kernel.llvm.processor import host
from foothill.runtime.tape import TapeBuilder


def interpret(kernel, *tensors, stage=0):
    """Run a kernel after the first `stage` passes."""
    tape = TapeBuilder()
    views = [tape.input(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]
    function, words = kernel.trace(*views)
    given = [tensors[views.index(word)] if word in views else word for word in words]
    for run in passes(host())[:stage]:
        function = run(function)
    interpreter = Interpreter(dict(zip(function.parameters, given, strict=True)))
    interpreter.run(function)
    return interpreter, [parameter for parameter in function.parameters if isinstance(parameter, ir.Buffer)]


STAGES = range(len(passes(host())) + 1)


@tl.kernel
def mixed(x, order, out, picked):
    for rows in tl.parallel(tl.Blocks(x.shape[0], 3)):
        weights = tl.exp(x[rows].load())
        backwards = x.as_strided(x.shape, (x.strides[0], -1), x.shape[1] - 1)[rows].load()
        x[rows].store(weights / weights.sum(1, keepdim=True))
        out[rows].store(x[rows].load() + backwards)
    positions = order.load()
    picked.scatter(positions, value=out[0].gather(positions + 1, mask=positions < 4), mask=positions != 2)


@pytest.mark.parametrize("stage", STAGES)
def test_every_kind_of_node_means_the_same_after_each_pass(stage):
    x, out, picked = torch.randn(7, 5), torch.empty(5, 7).T, torch.full((5,), 9.0)
    expected = x.softmax(1) + x.flip(1)
    interpret(mixed, x, torch.tensor([4, 2, 0, 1]), out, picked, stage=stage)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(picked, torch.tensor([expected[0, 1], expected[0, 2], 9, 9, 0]))


@tl.kernel
def product(a, b, out):
    out.store(tl.dot(a.load(), b.load().permute(1, 0), out.load()))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_dots_and_their_packed_operands(stage, dtype):
    a, b = torch.randint(-9, 9, (5, 11)).to(dtype), torch.randint(-9, 9, (70, 11)).to(dtype)
    out = torch.ones(5, 70, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    interpret(product, a, b, out, stage=stage)
    assert torch.equal(out.double(), a.double() @ b.double().T + 1)


@tl.kernel
def fill(out):
    for i in tl.loop(3):
        out[i : i + 2].store(i)


def test_the_last_writer_of_each_element_is_known():
    interpreter, (buffer,) = interpret(fill, torch.zeros(5))
    *written, last = interpreter.written_by(buffer).tolist()
    writers = [interpreter.writers[position] for position in written]
    assert last == NEVER_WRITTEN and [writer.iteration[0][1] for writer in writers] == [0, 1, 2, 2]
    assert writers[0].source == (__file__, fill.function.__code__.co_firstlineno + 3)


def test_an_access_outside_memory_raises():
    with pytest.raises(ir.KernelError, match="elements 2 to 3 lie outside"):
        interpret(fill, torch.zeros(3))
