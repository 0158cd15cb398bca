"""Decides how each operator runs on npu. The glue asks once for each operator, and once for each new kind of call."""

import functools
import importlib
from collections.abc import Collection, Sequence
from typing import Any

import torch

from foothill.card import checks, chips, faults, tables
from foothill.device import copies, enforcement, host_detour, options, tiled
from foothill.ops.registry import FUNCTIONAL_FORMS, LOWERINGS, load_lowerings
from foothill.runtime import backing, interception, plans
from foothill.runtime.glue import HOOKS, native
from foothill.runtime.internals import (
    OpOverload,
    has_kernel,
    is_zero_tensor,
    operators_with_kernel,
    packet_name,
    resized_out,
    schema_of,
    takes_numbers_as_tensors,
)
from foothill.runtime.locks import fork_safe_lock
from foothill.runtime.plans import CUSTOM_OPERATORS, Plan, Route, Trait
from foothill.runtime.program import load_program
from foothill.runtime.schemas import from_glue, operator_named, tensors_in, written_positions

# Their CPU kernels only rearrange sizes, strides and storages.
_METADATA_ONLY = {
    "aten::_efficientzerotensor",
    "aten::_nested_view_from_buffer",
    "aten::_reshape_alias",
    "aten::as_strided",
    "aten::is_set_to",
    "aten::set_",
    "aten::unfold",
    "aten::view",
    "aten::view_as_complex",
    "aten::view_as_real",
}
# Their CPU kernels work on any device's tensors. Dropout has no generator argument, but the pieces that it calls do.
_DIRECT = {"aten::native_dropout", "aten::resize_"}
_MIX_DEVICES = {"aten::copy_", "aten::copy", "aten::_ctc_loss", "aten::_ctc_loss_backward"}
# torch builds these from other operators, and they must see the real labels or return views.
_STAY_COMPOSITE = {
    "aten::_lazy_clone",
    "aten::_new_zeros_with_same_feature_meta",
    "aten::_pack_padded_sequence",
    "aten::_sparse_addmm",
    "aten::_unsafe_view",
    "aten::lift",
}
_CAST = torch.ops.aten._to_copy.default

_registered: set[str] = set()
_composite: set[str] = set()
_lock = fork_safe_lock()


def install(served_elsewhere: Collection[str]) -> None:
    """Puts the glue's kernel on torch's operators. A fallback would not do: it loses to their composite kernels."""
    HOOKS.update(describe=_describe, miss=_miss, run=_run, intercept=_intercept)
    HOOKS.update(with_base_formats=tiled.with_base_formats)
    for listeners in (chips.on_change, options.on_change):
        listeners.append(forget_plans)
    names = {name for name in operators_with_kernel("CPU") if name.startswith("aten::")}
    # Relabelling once around a composite is quicker than around each piece.
    for name in (
        *operators_with_kernel("CompositeExplicitAutograd"),
        *operators_with_kernel("CompositeExplicitAutogradNonFunctional"),
    ):
        packet, _, overload = name.partition(".")
        wanted = packet.startswith("aten::") and packet not in _STAY_COMPOSITE and not overload.endswith("out")
        if wanted and native().computes_values(name):
            names.add(name)
    _registered.update(names.difference(served_elsewhere))
    for name in _registered:
        native().register_backend(name)
    for op in CUSTOM_OPERATORS:
        plans.register_custom(op)
    for op in (_CAST, *(operator_named(f"aten::{name}") for name in tables.SEEN_WHOLE)):
        _register(op)


def forget_plans() -> None:
    """Has every operator and every call decided again."""
    _register_lowerings.cache_clear()
    native().forget_plans()


def plan_call(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan | None:
    """The plan that an eager call runs, or None if it has none."""
    _register_lowerings()
    tensors = tensors_in(args, kwargs)
    if any(tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor) for tensor in tensors):
        return None
    if op in (copies.CLONE, copies.COPY):
        return copies.plan_copy(op, args, kwargs)
    if op in CUSTOM_OPERATORS:
        lowering = LOWERINGS.get(op, CUSTOM_OPERATORS[op].lowering)
        if lowering is None or len({tensor.device for tensor in tensors}) > 1:
            return None
        return plans.make_plan(op, lowering, args, kwargs)
    return plans.make_plan(op, LOWERINGS[op], args, kwargs) if op in LOWERINGS else None


@functools.cache
def _register_lowerings() -> None:
    """Runs at the device's first call, so that activation need not import the kernel compiler."""
    with plans.outside_the_call():
        # These modules add lowerings. A GPU's own kernels are quicker to launch than fused ones for single calls.
        load_lowerings()
        for module in ("on_gpu" if backing.is_gpu() else "eager", "widened"):
            importlib.import_module(f"foothill.graph.{module}")
        for op in tuple(load_lowerings()):
            _register(op)


def _register(op: OpOverload) -> None:
    """Makes sure that calls of `op` reach the glue whole."""
    name = op.name()
    with _lock:
        if name in _registered or has_kernel(name, "PrivateUse1"):
            return
        _registered.add(name)
        if not has_kernel(name, "CPU"):
            _composite.add(name)
        if has_kernel(name, "CompositeImplicitAutograd"):
            native().register_autograd(name)
        native().register_backend(name)


def _describe(name: str) -> tuple[int, int]:
    _register_lowerings()
    op = operator_named(name)
    packet = schema_of(op).name
    traits = enforcement.ordering_traits(op)
    if name not in _registered and op not in CUSTOM_OPERATORS and not has_kernel(name, "CPU"):
        raise NotImplementedError(f"Could not run '{name}' on npu: it has a kernel for neither npu nor the CPU")
    if packet in _METADATA_ONLY:
        traits |= Trait.DIRECT | Trait.METADATA_ONLY
    if packet in _DIRECT:
        traits |= Trait.DIRECT
    if packet in _MIX_DEVICES:
        traits |= Trait.MIXES_DEVICES
    if op in CUSTOM_OPERATORS:
        traits |= Trait.CUSTOM | Trait.MIXES_DEVICES
    elif op in FUNCTIONAL_FORMS or backing.lacks_kernel(name):
        traits |= Trait.CUSTOM
    if name in _composite:
        traits |= Trait.COMPOSITE | Trait.MIXES_DEVICES * (op not in LOWERINGS)
    if op is torch.ops.aten.native_batch_norm.default:
        traits |= Trait.WRITES_IN_TRAINING
    if op is _CAST:
        traits |= Trait.WHOLE_ON_ONE_DEVICE
    if op in LOWERINGS or (op in CUSTOM_OPERATORS and CUSTOM_OPERATORS[op].lowering):
        traits |= Trait.KEYED | Trait.KEYED_BY_VALUES
    if op in (copies.CLONE, copies.COPY):
        traits |= Trait.KEYED | Trait.KEYED_BY_PLACE
    written = sum(1 << position for position in written_positions(op))
    return (traits | written << plans.WRITTEN_SHIFT) & (1 << 63) - 1, enforcement.signs(op)


def _miss(name: str, device: torch.device, checked: bool, in_pieces: bool, *values: Any) -> int:
    op = operator_named(name)
    args, kwargs = from_glue(op, values)
    passed_over = faults.passed_over
    if checked:
        call = checks.Call.of(op, args, kwargs)
        for finding in checks.findings(call):
            finding.report()
        if checks.is_double_cast(call):
            return int(Route.PYTHON)
    route = int(Route.DEFAULT) if in_pieces else _choose_route(op, device, args, kwargs)
    return route if faults.passed_over == passed_over else route | int(Route.ONCE)


def _choose_route(op: OpOverload, device: torch.device, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    if schema_of(op).name in _METADATA_ONLY or (op.name() in _composite and op not in LOWERINGS):
        return int(Route.DEFAULT)
    if tiled.any_tiled(args, kwargs):
        return int(Route.PYTHON)
    plan = plan_call(op, args, kwargs)
    if plan is None:
        in_python = op in CUSTOM_OPERATORS or backing.lacks_kernel(op.name()) or _must_resize(op, args, kwargs)
        return int(Route.PYTHON if in_python else Route.DEFAULT)
    native().offer(load_program(plan.tape, device, returns=(op, plan.returns)))
    return int(Route.TAPE)


def _must_resize(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a kernel of ours would serve the call but for the shape of `out`, which a tape cannot change."""
    if op not in FUNCTIONAL_FORMS:
        return False
    plan = plan_call(FUNCTIONAL_FORMS[op], args, {name: value for name, value in kwargs.items() if name != "out"})
    out = kwargs["out"]
    return plan is not None and plan.returns[0].dtype == out.dtype and plan.returns[0].shape != out.shape


def _through_functional_form(op: OpOverload, *args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    value = FUNCTIONAL_FORMS[op](*args, **kwargs)
    return resized_out(out, value.shape).copy_(value)


def _run(name: str, *values: Any) -> tuple[Any, ...]:
    op = operator_named(name)
    args, kwargs = from_glue(op, values)
    if op is _CAST:
        return (op(*args, **kwargs | {"dtype": checks.cast_double()}),)
    if not tiled.any_tiled(args, kwargs):
        if op in FUNCTIONAL_FORMS and not backing.lacks_kernel(name):
            return (_through_functional_form(op, *args, **kwargs),)
        if op not in CUSTOM_OPERATORS:
            return plans.as_returns(op, host_detour.run_on_host(op, args, kwargs))
        return plans.as_returns(op, CUSTOM_OPERATORS[op].stepwise(*args, **kwargs))
    if not takes_numbers_as_tensors(packet_name(op)):
        args = tuple(_number_as_tensor(*pair) for pair in zip(schema_of(op).arguments, args, strict=False))
    return plans.as_returns(op, tiled.run_operator(op, args, kwargs))


def _number_as_tensor(argument: torch.Argument, value: Any) -> Any:
    """torch had wrapped this number in a tensor, and takes it back as a number only for a few operators."""
    if not isinstance(argument.type, torch.TensorType) or not isinstance(value, int | float | complex):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")


def _intercept(name: str, *values: Any) -> tuple[Any, ...] | None:
    op = operator_named(name)
    args, kwargs = from_glue(op, values)
    if op is _CAST and checks.is_double_cast(checks.Call.of(op, args, kwargs)):
        kwargs["dtype"] = checks.cast_double()
    result = interception.ask_interceptors(op, args, kwargs)
    return None if result is NotImplemented else plans.as_returns(op, result)
