"""The rules that depend on one call alone. Eager calls and compiled graphs both ask `findings`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foothill.card import chips, faults, rules, tables
from foothill.card.rules import Rule
from foothill.runtime.internals import OpOverload, overload_name, packet_name, schema_of, suggest_memory_format
from foothill.runtime.schemas import leaves

HIGHEST_RANK = 8
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_HALVES = (torch.float16, torch.bfloat16)
_FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
_ALLOCATE = ("empty", "empty_strided")
_CAST = ("copy", "_to_copy")
_COPY = (*_CAST, "clone", "contiguous")
_MOVE_BYTES = (*_ALLOCATE, *_COPY, "_local_scalar_dense", "resize", "record_stream", "is_pinned")
_MAKE_ONLY = ("empty_like", "new_empty", "new_empty_strided")


@dataclass
class DeviceState:
    """What the rules need to know of the device, which fills this in."""

    jit_compile: Callable[[], bool] = lambda: False
    private_format: Callable[[Tensor], str | None] = lambda tensor: None


device = DeviceState()


@dataclass(frozen=True)
class Call:
    name: str  # with no namespace, and no underscore for in place
    overload: str
    arguments: Mapping[str, Any]

    @staticmethod
    def of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        names = (argument.name for argument in schema_of(op).arguments)
        return Call(*name_of(op), {**dict(zip(names, args, strict=False)), **kwargs})

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """Those on the device."""
        return [item for item in leaves(list(self.arguments.values())) if _on_npu(item)]

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Of the tensors on the device, and then of the one that the call is asked to make there."""
        asked = self.arguments.get("dtype")
        return [tensor.dtype for tensor in self.tensors] + ([asked] if isinstance(asked, torch.dtype) else [])

    @property
    def is_on_device(self) -> bool:
        return bool(self.tensors) or getattr(self.arguments.get("device"), "type", None) == "npu"


class Finding(NamedTuple):
    rule: str
    what: str
    subject: str

    def report(self, line: str | None = None) -> bool:
        return faults.report(rules.RULES[self.rule], self.what, line=line, subject=self.subject)


DOUBLE_CAST = Finding(rules.DOUBLE_CAST.name, "the card casts to float32 in place of float64", "")


class Signs(NamedTuple):
    """What a call must show before a check can fail. The glue looks for these, so other calls cost nothing."""

    dtypes: Collection[torch.dtype] = ()
    high_rank: bool = False
    channels_last: bool = False
    always: bool = False  # calls with a private format are always checked


@dataclass(frozen=True)
class Check:
    rule: Rule
    operators: Collection[str] | None  # None for all
    chips: Collection[str]
    signs: Signs
    fails: Callable[[Call], str | None]  # what is wrong, if anything is

    def names(self, name: str, overload: str) -> bool:
        return self.operators is not None and (name in self.operators or f"{name}.{overload}" in self.operators)


_CHECKS: list[Check] = []


def name_of(op: OpOverload) -> tuple[str, str]:
    return packet_name(op).removesuffix("_"), overload_name(op)


def signs_for(op: OpOverload) -> list[Signs]:
    """One entry for each check that may fail on a call of the operator."""
    return [check.signs for check in _checks_for(*name_of(op), chips.current().key) if faults.holds(check.rule)]


def findings(call: Call) -> list[Finding]:
    """What the current chip has against the call. Rules that are switched off find things too."""
    checks = _checks_for(call.name, call.overload, chips.current().key)
    if not checks or not call.is_on_device:
        return []
    return [Finding(check.rule.name, what, call.name) for check in checks if (what := check.fails(call))]


def has_rules(qualified_name: str) -> bool:
    """Whether some rule is about this very operator, which is named as in "aten::max.dim"."""
    namespace, _, rest = qualified_name.partition("::")
    name, _, overload = rest.partition(".")
    return namespace == "npu" or any(check.names(name.removesuffix("_"), overload) for check in _CHECKS)


def falls_back(op: OpOverload) -> bool:
    return op.namespace == "aten" and name_of(op)[0] in tables.CPU_FALLBACKS


def is_double_cast(call: Call) -> bool:
    get = call.arguments.get
    names_only_dtype = call.name == "_to_copy" and get("device") is None and get("layout") is None
    return names_only_dtype and call.is_on_device and get("dtype") == torch.float64 != call.dtypes[0]


def cast_double() -> torch.dtype:
    """The type that a call which `is_double_cast` gives."""
    return torch.float32 if DOUBLE_CAST.report() else torch.float64


@functools.cache
def _checks_for(name: str, overload: str, chip: str) -> list[Check]:
    on_chip = [check for check in _CHECKS if chip in check.chips]
    return [check for check in on_chip if check.operators is None or check.names(name, overload)]


def _check(
    rule: Rule, operators: Collection[str] | None, on_chips: Collection[str] | None = None, **signs: Any
) -> Callable[[Any], Any]:
    def register(fails: Callable[[Call], str | None]) -> Callable[[Call], str | None]:
        _CHECKS.append(Check(rule, operators, on_chips or rule.chips, Signs(**signs), fails))
        return fails

    return register


def _on_npu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == "npu"


def _is_empty(call: Call) -> bool:
    """The card returns from most such calls before it looks any further."""
    return bool(call.tensors) and call.tensors[0].numel() == 0


def _is_transfer(call: Call) -> bool:
    """Whether a copy goes from one device to another, or to or from the host."""
    source = call.arguments.get("src", call.arguments.get("self"))
    if call.name == "copy":
        return not isinstance(source, Tensor) or source.device != call.arguments["self"].device
    target = call.arguments.get("device")
    return target is not None and (target.type != source.device.type or target.index not in (None, source.device.index))


def _device_cast(call: Call) -> set[torch.dtype]:
    """The types that a copy converts between on the device. A blocking transfer converts on the host."""
    if call.name not in _CAST or _is_empty(call) or (_is_transfer(call) and not call.arguments.get("non_blocking")):
        return set()
    dtypes = {*call.dtypes, *(item.dtype for item in call.arguments.values() if isinstance(item, Tensor))}
    return dtypes if len(dtypes) == 2 else set()


def _lacks(dtypes: Collection[torch.dtype], verdict: str, call: Call) -> str | None:
    # The lists of types are those of the aclnn kernels, which run-time compilation does not use.
    if call.tensors and call.dtypes[0] in dtypes and not _is_empty(call) and not device.jit_compile():
        return f"{call.name} {verdict} for {call.dtypes[0]}"
    return None


for _lack in tables.LACKS:
    _check(rules.OPERATOR_DTYPE, _lack.operators.split(), dtypes=_lack.dtypes)(
        functools.partial(_lacks, _lack.dtypes, "has no kernel")
    )
_check(rules.DOUBTFUL_DTYPE, tables.DOUBTFUL_IN_FLOAT64, dtypes=[torch.float64])(
    functools.partial(_lacks, [torch.float64], "may have no kernel")
)
_check(rules.DOUBLE_CAST, ["_to_copy"], dtypes=[torch.float64])(lambda call: None)  # it changes the call instead


@_check(rules.NO_BFLOAT16, None, dtypes=[torch.bfloat16])
def _bfloat16(call: Call) -> str | None:
    if torch.bfloat16 in _device_cast(call):
        return "this chip cannot convert bfloat16"
    if call.name not in _MOVE_BYTES + _MAKE_ONLY and torch.bfloat16 in call.dtypes and not _is_empty(call):
        return f"this chip cannot run {call.name} on bfloat16"
    return None


@_check(rules.FLOAT8_CAST, _CAST, dtypes=_FLOAT8S)
def _float8_cast(call: Call) -> str | None:
    found = _device_cast(call).intersection(_FLOAT8S)
    # A transfer of these types converts on the host even if it does not block.
    return f"this chip cannot convert {found.pop()}" if found and not _is_transfer(call) else None


@_check(rules.COMPLEX_WITH_JIT, (*_ALLOCATE, "_to_copy"), dtypes=[torch.complex32, torch.complex64, torch.complex128])
def _complex_with_jit(call: Call) -> str | None:
    get = call.arguments.get
    dtype = get("dtype") or getattr(get("self"), "dtype", torch.float32)
    if device.jit_compile() and dtype.is_complex and getattr(get("device"), "type", "npu") == "npu":
        return "a complex tensor cannot be allocated while jit_compile is on"
    return None


@_check(rules.RANK_ABOVE_EIGHT, _COPY, high_rank=True)
def _rank(call: Call) -> str | None:
    rank = max((tensor.ndim for tensor in call.tensors), default=0)
    if rank <= HIGHEST_RANK or _is_empty(call) or device.jit_compile():
        return None
    if (call.name == "contiguous" or _is_transfer(call)) and all(tensor.is_contiguous() for tensor in call.tensors):
        return None
    return f"a copy on the device takes at most {HIGHEST_RANK} dimensions, but this tensor has {rank}"


@_check(rules.CHANNELS_LAST, ["_to_copy", "contiguous"], channels_last=True)
def _channels_last(call: Call) -> str | None:
    wanted = call.arguments.get("memory_format")
    if wanted not in _CHANNELS_LAST:
        return None
    # torch's own operators ask for the format that a tensor nearly has, which on the card would be the contiguous one.
    if call.name == "contiguous" and suggest_memory_format(call.tensors[0]) == wanted:
        return None
    return f"{wanted} is not supported"


@_check(rules.OPERATOR_CHIP, tables.NOT_ON_950, on_chips=["950"], always=True)
@_check(rules.OPERATOR_CHIP, tables.ONLY_ON_950, on_chips=set(chips.CHIPS) - {"950"}, always=True)
def _operator_chip(call: Call) -> str:
    return f"this chip does not have {call.name}"


@_check(rules.CPU_FALLBACK, tables.CPU_FALLBACKS, always=True)
def _cpu_fallback(call: Call) -> str:
    return f"The operator 'aten::{call.name}' has no npu kernel, and will fall back to run on the CPU"


def _is_half_nz(tensor: Tensor) -> bool:
    return tensor.dtype in _HALVES and device.private_format(tensor) == "FRACTAL_NZ"


@_check(rules.NZ_NARROW_MATMUL, ["mm", "addmm", "matmul", "linear"])
def _nz_narrow(call: Call) -> str | None:
    weight = next(call.arguments[name] for name in ("mat2", "other", "weight") if name in call.arguments)
    if weight.ndim == 2 and 1 in weight.shape and _is_half_nz(weight) and not device.jit_compile():
        return f"{call.name} refuses a FRACTAL_NZ weight of shape {list(weight.shape)}"
    return None


@_check(rules.NZ_UNALIGNED_GROUPS, ["npu_grouped_matmul"])
def _nz_unaligned(call: Call) -> str | None:
    for weight in call.arguments["weight"]:
        if _is_half_nz(weight) and any(size % 16 for size in weight.shape[-2:]):
            return f"{call.name} refuses a FRACTAL_NZ weight of shape {list(weight.shape)}"
    return None


@_check(rules.PRIVATE_FORMAT_COPY, ["copy"])
def _private_copy(call: Call) -> str | None:
    name = next(filter(None, map(device.private_format, call.tensors)), None)
    if name and _on_npu(call.arguments["self"]) and not _is_empty(call):
        return f"this chip cannot copy a tensor in the format {name} on the device"
    return None
