import pytest
import torch
import torch.nn.functional as F
import torch_npu


def learned(*shape):
    return torch.randn(shape, requires_grad=True)


def test_products_and_norms(check):
    check(torch_npu.npu_linear, F.linear, learned(3, 8), learned(5, 8), learned(5))
    check(torch_npu.npu_bmmV2, lambda a, b, _: a @ b, learned(2, 3, 8), learned(2, 8, 5), [])
    check(torch_npu.npu_layer_norm_eval, F.layer_norm, torch.randn(3, 8), [8], torch.randn(8))
    loss = lambda x, labels: F.cross_entropy(x, labels, reduction="none")  # noqa: E731
    check(torch_npu.npu_softmax_cross_entropy_with_logits, loss, learned(3, 8), torch.rand(3, 8))
    check(torch_npu.npu_mish, F.mish, learned(3, 8))
    check(torch_npu.npu_silu_, lambda x: F.silu(x, inplace=True), torch.randn(3, 8))


@pytest.mark.parametrize(
    ("operator", "arguments", "formula"),
    [
        (torch_npu.npu_transpose, ([1, 0],), lambda x: x.T),
        (torch_npu.npu_confusion_transpose, ([1, 0], [2, 12], True), lambda x: x.T.reshape(2, 12)),
        (torch_npu.npu_confusion_transpose, ([1, 0], [2, 12], False), lambda x: x.reshape(2, 12).T),
        (torch_npu.npu_broadcast, ([2, 4, 6],), lambda x: torch.stack([x, x])),
        (torch_npu.npu_slice, ([1, 2], [2, -1]), lambda x: x[1:3, 2:]),
        (torch_npu.npu_indexing, ([0, 1], [4, 6], [1, 2]), lambda x: x[:, 1::2]),
        (torch_npu.npu_pad, ([1, 0, 0, 2],), lambda x: F.pad(x, (0, 2, 1, 0))),
        (torch_npu.npu_sort_v2, (0, True), lambda x: x.sort(0, descending=True).values),
        (torch_npu.npu_max.dim, (1,), lambda x: tuple(x.max(1))),
        (torch_npu.npu_min.dim, (0, True), lambda x: tuple(x.min(0, True))),
    ],
)
def test_movement(check, operator, arguments, formula):
    check(operator, lambda x, *_: formula(x), torch.randn(4, 6), *arguments)


def test_one_hot(check):
    check(torch_npu.npu_one_hot, lambda x, **_: F.one_hot(x, 4) * 2.0, torch.tensor([3, 0]), depth=4, on_value=2)


def test_fast_gelu_under_its_older_name(check):
    check(torch_npu.fast_gelu, lambda x: x * torch.sigmoid(1.702 * x), learned(3, 8))


@pytest.mark.parametrize("p", [0.5, 2.0])
def test_renorm_backward(check, p):
    def formula(dy, x, *options):
        return torch.func.vjp(lambda x: x.renorm(*options), x)[1](dy)

    x = torch.randn(2, 3, 4) * torch.tensor([[1.0], [0.01], [2.0]])  # the middle one is left as it is
    check(torch_npu.npu_renorm_backward, formula, torch.randn(2, 3, 4), x, p, -2, 1.0)
