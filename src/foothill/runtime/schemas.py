"""What an operator's schema says about a call of it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from foothill.runtime.glue import native
from foothill.runtime.internals import MKLDNN_LAYOUT, OpOverload, packet_name, schema_of

# These update their running statistics, although their schemas do not say so.
_UNDECLARED_WRITERS = {"aten::native_batch_norm", "aten::batch_norm_update_stats"}
_PICK_ELEMENTS = ("index", "scatter", "gather", "embedding", "take", "put", "masked")
_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr, MKLDNN_LAYOUT)
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


def operator_named(name: str) -> OpOverload:
    """The operator with a name such as "aten::add.Tensor"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def in_order(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Every argument of the call, in the schema's order, with defaults filled in."""
    values = list(args)
    unused = dict(kwargs)
    for argument in schema_of(op).arguments[len(args) :]:
        if argument.name not in unused and not argument.has_default_value():
            raise TypeError(f"{op.name()} is missing its argument {argument.name}")
        values.append(unused.pop(argument.name, argument.default_value))
    if unused or len(values) > len(schema_of(op).arguments):
        raise TypeError(f"too many arguments for {schema_of(op)}")
    return values


def from_glue(op: OpOverload, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` of a call that the glue passed on, where enumerations had become integers."""
    args, kwargs = [], {}
    for (keyword, meanings), value in zip(_decoders(op), values, strict=True):
        if meanings and value is not None:
            value = meanings.get(value, value)
        if keyword:
            kwargs[keyword] = value
        else:
            args.append(value)
    return tuple(args), kwargs


@functools.cache
def _decoders(op: OpOverload) -> list[tuple[str | None, dict[int, Any] | None]]:
    return [
        (argument.name if argument.kwarg_only else None, _enumerations().get(_bare_type(argument)))
        for argument in schema_of(op).arguments
    ]


def _bare_type(argument: torch.Argument) -> str:
    return str(argument.real_type).removeprefix("Optional[").removesuffix("]")  # type: ignore[attr-defined]


@functools.cache
def _enumerations() -> dict[str, dict[int, Any]]:
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return {
        "ScalarType": {native().scalar_type(dtype): dtype for dtype in dtypes},
        "Layout": dict(enumerate(_LAYOUTS)),
        "MemoryFormat": dict(enumerate(_MEMORY_FORMATS)),
    }


@functools.cache
def written_positions(op: OpOverload) -> tuple[int, ...]:
    """The positions of the arguments that the operator may write."""
    undeclared = ("running_mean", "running_var") if schema_of(op).name in _UNDECLARED_WRITERS else ()
    return tuple(
        position
        for position, argument in enumerate(schema_of(op).arguments)
        if argument.name in undeclared or (argument.alias_info is not None and argument.alias_info.is_write)
    )


def written_arguments(op: OpOverload, values: Sequence[Any]) -> list[Any]:
    """The tensors or views that a call writes, given its arguments `in_order`."""
    if schema_of(op).name == "aten::native_batch_norm" and not values[5]:  # not training
        return [item for position in written_positions(op)[2:] for item in leaves(values[position])]
    return [item for position in written_positions(op) for item in leaves(values[position]) if item is not None]


def draws(op: OpOverload, values: Sequence[Any]) -> bool:
    """Whether a call takes random numbers, given its arguments `in_order`. Attention does only for its dropout."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = {argument.name: value for argument, value in zip(schema_of(op).arguments, values, strict=True)}
    return named.get("dropout_p") != 0


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested lists and tuples, in order."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return [item for item in leaves((args, *kwargs.values())) if isinstance(item, torch.Tensor)]


def touches_values(op: OpOverload) -> bool:
    """False if it takes its tensors only for their shapes, types and places."""
    name = packet_name(op)
    if op.is_view or torch.Tag.inplace_view in op.tags or name.endswith("_like"):
        return False
    return not name.startswith(("new_", "is_pinned", "is_same_size", "is_set_to", "_has_compatible", "sym_"))


def picks_elements(op: OpOverload) -> bool:
    """Whether indices or lengths may decide which elements of its arguments it touches."""
    may_use_cache = op.namespace != "aten" and (schema_of(op).is_mutable or "attention" in packet_name(op))
    return may_use_cache or any(word in packet_name(op) for word in _PICK_ELEMENTS)


@functools.cache
def touches_every_element(op: OpOverload) -> bool:
    return touches_values(op) and not picks_elements(op)
