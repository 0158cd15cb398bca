"""Operators that the card has and torch's CPU lacks."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu  # noqa: F401


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool3d(x, 2),
        lambda x: torch.cdist(x, x + 1, p=1),
        lambda x: F.interpolate(x, size=(3, 3), mode="bilinear", antialias=True),
        lambda x: F.grid_sample(x, x[..., :2].detach() / 2, align_corners=False),
        lambda x: x.prod(1),
        lambda x: F.binary_cross_entropy_with_logits(x, x.detach().sigmoid(), reduction="none"),
    ],
)
def test_half_types_run_in_float32(function):
    x = torch.randn(2, 4, 4, 6, generator=torch.Generator().manual_seed(0)).half()
    results = []
    for leaf in (x.to("npu").requires_grad_(), x.double().requires_grad_()):
        y = function(leaf)
        assert y.dtype == leaf.dtype
        results.append([y.cpu().double(), torch.autograd.grad(y.sum(), leaf)[0].cpu().double()])
    torch.testing.assert_close(*results, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 2, 2)])
def test_a_loss_takes_int32_classes(shape):
    x, classes = torch.randn(shape), torch.randint(3, (shape[0], *shape[2:]))
    results = []
    for leaf, target in ((x.npu().requires_grad_(), classes.int().npu()), (x.requires_grad_(), classes)):
        loss = F.nll_loss(leaf, target)
        results.append([loss.cpu(), torch.autograd.grad(loss, leaf)[0].cpu()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_one_hot_keeps_the_type_of_its_classes(dtype):
    classes = torch.tensor([2, 0], dtype=dtype, device="npu")
    expected = torch.tensor([[0, 0, 1], [1, 0, 0]], dtype=dtype)
    torch.testing.assert_close(F.one_hot(classes).cpu(), expected)
    with torch.inference_mode():
        torch.testing.assert_close(F.one_hot(classes, 3).cpu(), expected)
    compiled = torch.compile(lambda x: F.one_hot(x, 3), fullgraph=True)
    torch.testing.assert_close(compiled(classes).cpu(), expected)


@pytest.mark.parametrize("function", [torch._softmax, torch._log_softmax])
def test_softmax_from_half_to_float(function):
    x, dy = torch.randn(3, 8).half(), torch.randn(3, 8)
    leaf, exact = x.npu().requires_grad_(), x.double().requires_grad_()
    got, want = function(leaf, 1, True), function(exact, 1, False)
    torch.testing.assert_close(got.cpu(), want.float())
    (grad,), (exact_grad,) = torch.autograd.grad(got, leaf, dy.npu()), torch.autograd.grad(want, exact, dy.double())
    torch.testing.assert_close(grad.cpu(), exact_grad.half())
    with pytest.raises(IndexError, match="out of range"):
        function(leaf, 2, True)


@pytest.mark.parametrize("parameters", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("count", [1, 2])
def test_layer_norm_sums_its_parameters_gradients_in_float32(parameters, count):
    torch.manual_seed(0)
    given = torch.randn(2048, 8).bfloat16(), *torch.randn(count, 8).to(parameters)
    results = []
    for leaves in ([t.npu().requires_grad_() for t in given], [t.double().requires_grad_() for t in given]):
        y = F.layer_norm(leaves[0], [8], *leaves[1:])
        grads = torch.autograd.grad(y, leaves, given[0].abs().to(y))
        results.append([grad.cpu().double() / 10 for grad in grads])
        assert [grad.dtype for grad in grads] == [leaf.dtype for leaf in leaves]
    torch.testing.assert_close(*results, rtol=1e-2, atol=3e-2)


def test_the_pieces_of_sync_batch_norm_make_batch_norm():
    torch.manual_seed(0)
    x, dy, (weight, bias) = torch.randn(5, 3, 4), torch.randn(5, 3, 4), torch.randn(2, 3)
    exact = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    running = torch.zeros(3).double(), torch.ones(3).double()
    y = F.batch_norm(exact[0], *running, *exact[1:], training=True)
    expected = [y, *running, *torch.autograd.grad(y, exact, dy.double())]

    x, dy, weight, bias, counts = (tensor.to("npu") for tensor in (x, dy, weight, bias, torch.tensor([8, 12])))
    running = torch.zeros(3, device="npu"), torch.ones(3, device="npu")
    means, rstds = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in x.split([2, 3])), strict=True))
    mean, rstd = torch.batch_norm_gather_stats_with_counts(x, means, rstds, *running, 0.1, 1e-5, counts)
    *sums, d_weight, d_bias = torch.batch_norm_backward_reduce(dy, x, mean, rstd, weight, True, True, True)
    dx = torch.batch_norm_backward_elemt(dy, x, mean, rstd, weight, *sums, counts)
    got = [
        torch.batch_norm_elemt(x, weight, bias, mean, rstd, 1e-5, out=x.new_empty(0)),
        *running,
        dx,
        d_weight,
        d_bias,
    ]
    torch.testing.assert_close([tensor.cpu().double() for tensor in got], expected, rtol=1e-4, atol=1e-5)
