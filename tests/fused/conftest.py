"""`check` holds an operator to a formula in float64: values, gradients, the fake kernel and the schema."""

import sys
from pathlib import Path

import pytest
import torch
import torch_npu
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves, tree_map_only

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
OPCHECKS = ("test_schema", "test_faketensor")
DROPIN = Path(torch_npu.__file__).parent  # which calls a few operators on a test's behalf


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def opchecked():
    """The overloads that --opcheck has reached."""
    return set()


def opcheck(overload, args, kwargs, result, is_first):
    checks = [*OPCHECKS, "test_aot_dispatch_dynamic" if is_first else "test_aot_dispatch_static"]
    if any(x.is_floating_point() and x.dtype.itemsize == 1 for x in tensors_in((args, kwargs))):
        checks.remove("test_schema")  # it calls allclose, which torch lacks for float8
    if kwargs.get("keep_prob", 1) < 1:
        checks[-1] = "test_aot_dispatch_dynamic"  # only symbols can hold the seed that a graph draws
    if not all(x.is_floating_point() for x in tensors_in(result)[:1]):  # opcheck would add the rest to it, in place
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
    with torch.random.fork_rng(devices=[0], device_type="npu"):
        torch.library.opcheck(overload, args, kwargs, test_utils=checks)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


@pytest.fixture(autouse=True)
def opcheck_of_every_call(request, monkeypatch, opchecked):
    """With --opcheck, each npu call that a test makes itself is checked once it has returned, under AOTAutograd too."""
    if not request.config.getoption("--opcheck") or "kernels_run" in request.fixturenames:
        return

    def checked(call, operator, /, *args, **kwargs):
        result = call(operator, *args, **kwargs)
        is_from_test = Path(sys._getframe(2).f_code.co_filename).parent in (Path(__file__).parent, DROPIN)
        tensors = tensors_in((args, kwargs))
        is_eager = all(type(x) is torch.Tensor for x in tensors) and any(x.device.type == "npu" for x in tensors)
        is_eager &= not (torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack())
        is_capturing = torch.npu.is_current_stream_capturing()
        name = getattr(operator, "overloadpacket", operator)._qualified_op_name
        if is_from_test and is_eager and name.startswith(("npu::", "atb::")) and not is_capturing:
            if isinstance(operator, OpOverloadPacket):
                operator = getattr(operator, torch._C._jit_resolve_packet(name, *args, **kwargs))
            opcheck(operator, args, kwargs, result, is_first=operator.name() not in opchecked)
            opchecked.add(operator.name())
        return result

    for kind in (OpOverloadPacket, OpOverload):
        monkeypatch.setattr(kind, "__call__", lambda *a, _call=kind.__call__, **k: checked(_call, *a, **k))


def to_npu(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to("npu").requires_grad_(x.requires_grad), tree)


def to_double(tree):
    def widen(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x.clone()

    return tree_map_only(torch.Tensor, widen, tree)


def assert_close(got, want, tolerance=None):
    """`want` is exact. A quantised int8 may be one step off where the exact value is a near tie."""
    assert got.device.type == "npu"
    assert got.shape == want.shape
    got, want = got.detach().cpu(), want.detach()
    if got.is_floating_point():
        tolerance = tolerance or TOLERANCES[got.dtype]
        size = want[want.isfinite()].abs().max().item() if want.isfinite().any() else 1.0
        torch.testing.assert_close(got.double(), want.double(), rtol=tolerance, atol=tolerance * size / 4)
    elif want.is_floating_point():
        info = torch.iinfo(got.dtype)
        assert (got - want.clamp(info.min, info.max)).abs().max() <= 0.5 + (tolerance or 1e-3)
    else:
        assert got.equal(want.to(got.dtype))


@pytest.fixture
def close():
    return assert_close


@pytest.fixture
def npu():
    return to_npu


@pytest.fixture
def check():
    def run(operator, formula, *args, tolerance=None, **kwargs):
        """`formula` takes the arguments in float64, and returns the leading results, or None for one to pass over.

        It writes in place what the operator does. Inputs that require a gradient have it compared.
        """
        arguments, exact = to_npu((args, kwargs)), to_double((args, kwargs))
        overload = getattr(operator, "default", operator)
        # torch's check of the autograd registration knows no npu, so the gradients below stand in for it.
        torch.library.opcheck(overload, *arguments, test_utils=OPCHECKS)

        result = operator(*arguments[0], **arguments[1])
        expected = formula(*exact[0], **exact[1])
        pairs = [
            pair
            for pair in zip(tree_leaves(result), tree_leaves(expected), strict=False)
            if all(map(torch.is_tensor, pair))
        ]
        assert pairs or result is None
        inputs = [pair for pair in zip(*map(tree_leaves, (arguments, exact)), strict=True) if torch.is_tensor(pair[0])]
        for got, want in pairs:
            assert_close(got, want, tolerance)
        for got, want in inputs:
            assert_close(got.float() if got.dtype.itemsize == 1 and got.is_floating_point() else got, want, tolerance)

        learned = [pair for pair in inputs if pair[0].requires_grad]
        if learned:
            got, want = next(pair for pair in pairs if pair[0].is_floating_point())
            seed = torch.randn(got.shape).to(got.dtype) * want.isfinite()
            got.backward(seed.to("npu"))
            want.backward(seed.double())
            for got, want in learned:
                assert_close(got.grad, want.grad, tolerance)
        return result

    return run
