import copy

import pytest
import torch
from torch_npu import optim

GRADS = torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(0))
START = torch.randn(4, 6, generator=torch.Generator().manual_seed(1))


def trained(optimizer_type, start, grads=GRADS, **options):
    parameter = start.clone().requires_grad_()
    optimizer = optimizer_type([parameter], lr=0.1, **options)
    for grad in grads:
        optimizer.zero_grad()
        (parameter * grad.to(parameter)).sum().backward()
        optimizer.step()
    return parameter.detach().cpu().double()


def assert_trains_to(want, name, grads=GRADS, **options):
    got = trained(getattr(optim, f"NpuFused{name}"), START.to("npu"), grads, **options)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
        ("Adadelta", {}),
        ("RMSprop", {"centered": True}),
    ],
)
def test_rules_that_torch_has(name, options):
    assert_trains_to(
        trained(getattr(torch.optim, name), START.double(), weight_decay=0.1, **options),
        name,
        weight_decay=0.1,
        **options,
    )


def adam_directions(grads, eps):
    mean = square = 0
    for grad in grads.double():
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        yield mean / (square.sqrt() + eps)


def test_lamb():
    weight = START.double()
    for direction in adam_directions(GRADS, 1e-6):
        update = direction + 0.1 * weight
        weight = weight - 0.1 * weight.norm() / update.norm() * update
    assert_trains_to(weight, "Lamb", weight_decay=0.1)


def test_bert_adam():
    weight = START.double()
    clipped = GRADS / GRADS.flatten(1).norm(dim=1).view(3, 1, 1)
    for rate, direction in zip((0, 1, 2 / 3), adam_directions(clipped, 1e-6), strict=True):
        weight = weight - 0.1 * rate * (direction + 0.01 * weight)
    assert_trains_to(weight, "BertAdam", warmup=0.25, t_total=4)


def test_adamp_is_adam_until_the_gradient_is_orthogonal_to_the_weight():
    assert_trains_to(trained(torch.optim.Adam, START.double()), "AdamP", delta=0.0)
    unit = torch.nn.functional.normalize(START.double())
    tangent = lambda x: x - unit * (unit * x).sum(1, keepdim=True)  # noqa: E731
    grad = tangent(GRADS[0].double())
    assert_trains_to(START - 0.1 * tangent(grad.sign()), "AdamP", grad[None])


def test_tensorflow_rmsprop():
    weight, square, velocity = START.double(), 1, 0
    for grad in GRADS.double():
        square = 0.9 * square + 0.1 * grad**2
        velocity = 0.5 * velocity + 0.1 * grad / square.sqrt()
        weight = weight - velocity
    assert_trains_to(weight, "RMSpropTF", momentum=0.5)


def test_gradients_are_clipped_and_zeroed_but_never_dropped():
    parameter = torch.ones(4, device="npu", requires_grad=True)
    optimizer = optim.NpuFusedSGD([parameter], lr=0.1)
    parameter.sum().backward()
    assert optimizer.clip_grad_norm_fused_(1.0).item() == 2
    assert parameter.grad.tolist() == pytest.approx([0.5] * 4, abs=1e-5)
    optimizer.zero_grad()
    assert parameter.grad.tolist() == [0] * 4
    with pytest.raises(ValueError, match="set_to_none"):
        optimizer.zero_grad(set_to_none=True)


def test_a_copy_of_lamb_keeps_its_options():
    parameter = torch.nn.Parameter(torch.randn(4).npu())
    original = optim.NpuFusedLamb([parameter], adam=True, use_global_grad_norm=True)
    twin = copy.deepcopy(original)
    for optimizer in (original, twin):
        optimizer.param_groups[0]["params"][0].grad = torch.arange(4.0).npu()
        optimizer.step()
    assert twin.param_groups[0]["params"][0].equal(parameter)
