"""Optimizer steps, box regression, the pieces of a synchronised batch norm and the split cross-entropy."""

import math

import pytest
import torch
import torch.nn.functional as F
import torch_npu


def test_adam_w_steps_as_torch_does(npu, close):
    exact = torch.nn.Parameter(torch.randn(3, 8).double())
    optimizer = torch.optim.AdamW([exact], 0.1, (0.8, 0.9), 1e-3, 0.2, maximize=True)
    state = npu((exact.detach().float(), torch.zeros(3, 8), torch.zeros(3, 8)))
    for step in range(3):
        exact.grad = torch.randn(3, 8).double()
        optimizer.step()
        numbers = 0.8**step, 0.9**step, 0.1, 0.2, 0.8, 0.9, 1e-3
        results = torch_npu.npu_apply_adam_w(*numbers, npu(exact.grad.float()), None, False, True, out=state)
        assert all(result is tensor for result, tensor in zip(results, state, strict=True))
        close(state[0], exact)


@pytest.mark.parametrize("nesterov", [False, True])
def test_adam(check, nesterov):
    def formula(*arguments, var, m, v):
        grad = arguments[6]
        m.mul_(0.8).add_(0.2 * grad)
        v.mul_(0.9).add_(0.1 * grad**2)
        direction = 0.8 * m + 0.2 * grad if nesterov else m
        return var.sub_(0.1 * math.sqrt(1 - 0.81) / (1 - 0.64) * direction / (v.sqrt() + 1e-3)), m, v

    grad, var, m, v = (torch.rand(3, 8) for _ in range(4))
    numbers = 0.64, 0.81, 0.1, 0.8, 0.9, 1e-3
    check(torch.ops.npu.npu_apply_adam.out, formula, *numbers, grad, False, nesterov, var=var, m=m, v=v)


def overlaps(a, b, trans):
    if trans:
        a, b = (torch.cat([x[:2] - x[2:] / 2, x[:2] + x[2:] / 2]) for x in (a, b))
    sides = [(a[i + 2].minimum(b[i + 2]) - a[i].maximum(b[i])).relu() for i in (0, 1)]
    width, height = (a[i + 2].maximum(b[i + 2]) - a[i].minimum(b[i]) for i in (0, 1))
    union = sum((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)) - sides[0] * sides[1]
    iou = sides[0] * sides[1] / union
    diou = iou - sum((a[i] + a[i + 2] - b[i] - b[i + 2]) ** 2 for i in (0, 1)) / 4 / (width**2 + height**2)
    v = 4 / math.pi**2 * torch.sub(*(torch.atan2(x[2] - x[0], x[3] - x[1]) for x in (a, b))) ** 2
    ciou = diou - v * (v / (1 - iou + v)).detach()
    return {"giou": (iou - 1 + union / (width * height))[:, None], "diou": diou[None], "ciou": ciou[None]}


@pytest.mark.parametrize(("name", "trans"), [("giou", True), ("diou", False), ("ciou", True)])
def test_overlaps(check, name, trans):
    boxes = [(torch.rand(4, 9) + torch.tensor([[0], [0], [1], [1]])).requires_grad_() for _ in range(2)]
    check(getattr(torch_npu, f"npu_{name}"), lambda a, b, *_: overlaps(a, b, trans)[name], *boxes, trans, False)


def test_box_coding(check):
    anchors, boxes = torch.tensor([[0.0, 0, 9, 19]] * 2), torch.tensor([[5.0, 0, 24, 9], [0, 10, 4, 49]])
    deltas = torch.tensor([[1, -0.25, math.log(2), -math.log(2)], [-0.25, 1, -math.log(2), math.log(2)]])
    means, stds = torch.tensor([0, 0.5, 0, 1]), torch.tensor([0.25, 0.5, 1, 2])
    deltas, numbers = (deltas - means) / stds, (*means.tolist(), *stds.tolist())
    check(torch_npu.npu_bounding_box_encode, lambda *_: deltas, anchors, boxes, *numbers)
    inside = boxes.minimum(torch.tensor([19, 39, 19, 39]))
    check(torch_npu.npu_bounding_box_decode, lambda *_: inside, anchors, deltas, *numbers, [40, 20], 0.016)


def test_batch_norm_from_the_sums_of_two_cards(check):
    def sums(x, _=None):
        return x.sum((0, 2)), x.square().sum((0, 2))

    def formula(_, __, ___, running_mean, running_var, *rest):
        variance, mean = torch.var_mean(x.double(), (0, 2), correction=0)
        running_mean.lerp_(mean, 0.1)
        running_var.lerp_(variance, 0.1)
        return mean, (variance + 1e-3) ** -0.5

    x = torch.randn(5, 3, 4)
    check(torch_npu.batch_norm_reduce, sums, x, 1e-3)
    parts = map(torch.stack, zip(sums(x[:2]), sums(x[2:]), strict=True))
    running, counts = (torch.rand(3), torch.rand(3)), torch.tensor([8.0, 12.0])
    check(torch_npu.batch_norm_gather_stats_update, formula, x[:2], *parts, *running, 0.1, 1e-3, counts)


def test_sign_bits(check):
    x = torch.tensor([1.0, -2, 0, -1, -1, -1, -1, 3, 5, -1])
    packed = torch.tensor([[0b10000101], [0b01]], dtype=torch.uint8)
    check(torch_npu.npu_sign_bits_pack, lambda *_: packed, x, 2)
    signs = F.pad(torch.where(x < 0, -1.0, 1.0), (0, 6), value=-1).view(4, 4)
    check(torch_npu.npu_sign_bits_unpack, lambda *_: signs, packed.flatten(), 4, torch.float16)


@pytest.mark.parametrize("keeps_logits", [False, True])
def test_cross_entropy_over_a_split_vocabulary(npu, close, keeps_logits):
    x, weight, target = (torch.randn(11, 16) / 4).half(), torch.randn(2, 8, 16).half(), torch.arange(4, 15)
    exact = [tensor.double().requires_grad_() for tensor in (x, weight)]
    expected, grad = F.cross_entropy(exact[0] @ exact[1].flatten(0, 1).T, target, reduction="none"), torch.rand(11)
    expected.backward(grad.double())

    x, weight, target, grad = npu((x, weight, target, grad))
    # Callers give the end as the last word, or as the one after it.
    cards = [
        torch_npu.npu_fused_linear_online_max_sum(x, weight[card], target, start, end, keeps_logits)
        for card, (start, end) in enumerate([(0, 8), (8, 15)])
    ]
    largest = torch.maximum(cards[0][0], cards[1][0])
    total = sum(card[1] * (card[0] - largest).exp() for card in cards)
    predicted = torch.where(target < 8, *(card[2] + card[0] - largest for card in cards))
    d_x = 0
    for place, (*_, mask, local, logits) in enumerate(cards):
        loss, softmax = torch_npu.npu_fused_cross_entropy_loss_with_max_sum(
            largest, total, predicted, vocab_parallel_logits=logits
        )
        assert (softmax is not None) == keeps_logits
        close(loss, expected, 3e-3)
        share, d_weight = torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
            grad, x, weight[place], mask, local, 0.0, largest, total, softmax
        )
        close(d_weight, exact[1].grad[place], 1e-2)
        d_x = d_x + share
    close(d_x, exact[0].grad, 1e-2)


def test_quantised_rms_norm(check):
    def formula(x, gamma, beta, scale, offset, output):
        exact = (F.rms_norm(x, [16], gamma[0], 1e-5) + beta) / scale + offset
        output.copy_(exact.round())

    x, gamma, beta = torch.randn(3, 16).half(), *torch.randn(2, 1, 16).half()
    factors = torch.tensor([0.3]).half(), torch.tensor([2], dtype=torch.int8)
    check(torch_npu._npu_quant_rms_norm, formula, x, gamma, beta, *factors, torch.zeros(3, 16, dtype=torch.int8))
