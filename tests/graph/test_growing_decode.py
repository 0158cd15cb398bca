import pytest
import torch
import torch_npu  # noqa: F401
from mindiesd.compilation import MindieSDBackend
from torch.nn import functional

from foothill.kernel.llvm import jit

HEADS, HEAD_SIZE = 2, 32


def decode(token, keys, values, weight):
    query, key, value = functional.linear(token, weight).view(3, 1, HEADS, 1, HEAD_SIZE)
    keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
    return functional.scaled_dot_product_attention(query, keys, values).view_as(token), keys, values


@pytest.mark.parametrize("compiles", [False, True])
def test_a_growing_cache_needs_no_new_kernel(compiles, monkeypatch):
    torch.manual_seed(0)
    width = HEADS * HEAD_SIZE
    weight, tokens = torch.randn(3 * width, width) / 8, torch.randn(72, 1, width)
    expected = [torch.randn(1, HEADS, 2, HEAD_SIZE).double() for _ in range(2)]
    cache = [tensor.float().npu() for tensor in expected]
    parameter = torch.nn.Parameter(weight.npu(), requires_grad=False)
    step = torch.compile(decode, backend=MindieSDBackend(), fullgraph=True) if compiles else decode
    for number, token in enumerate(tokens):
        if number == 3:
            monkeypatch.setattr(jit, "load", lambda *_, **__: pytest.fail("a later step loaded a kernel"))
        got, *cache = step(token.npu(), *cache, parameter)
        wanted, *expected = decode(token.double(), *expected, weight.double())
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=0, atol=1e-5)
