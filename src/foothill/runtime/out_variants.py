"""Has torch's kernels write a result where it belongs, which saves copying it there."""

import functools

import torch

from foothill.runtime.internals import OpOverload, packet_name, schema_of
from foothill.runtime.tape import AtenCall, SlotKind, Step

# With the pointwise operators, these keep the strides of an `out` of the right shape. Others may lay it out anew.
_KEEP_STRIDES = {
    *("all", "amax", "amin", "any", "argmax", "argmin", "linalg_vector_norm", "mean", "prod", "std", "sum", "var"),
    *("addmm", "baddbmm", "bmm", "mm", "mv", "cat", "stack", "gather", "index_select", "tril", "triu"),
    *("cumsum", "sort", "topk", "_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
}


def writing_in_place(step: Step) -> Step:
    """The same work through the operator's `out` form, if its results have fixed places and it has such a form."""
    if not isinstance(step, AtenCall) or step.on_device or (variant := _out_variant(step.op)) is None:
        return step
    if not all(view and view.slot.kind is SlotKind.CONSTANT and 0 not in view.strides for view in step.results):
        return step
    names = [argument.name for argument in schema_of(variant).arguments if argument.is_out]
    places = dict(zip(names, step.results, strict=True))
    return AtenCall(variant, step.args, {**step.kwargs, **places}, (None,) * len(places))


@functools.cache
def _out_variant(op: OpOverload) -> OpOverload | None:
    is_known = torch.Tag.pointwise in op.tags or packet_name(op) in _KEEP_STRIDES
    if (
        op.namespace != "aten"
        or not is_known
        or schema_of(op).is_mutable
        or torch.Tag.nondeterministic_seeded in op.tags
    ):
        return None
    for name in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, name)
        outs = sum(argument.is_out for argument in schema_of(variant).arguments)
        if outs == len(schema_of(op).returns) and _inputs(variant) == _inputs(op):
            return None if torch.Tag.generated in variant.tags else variant  # a generated one copies
    return None


def _inputs(op: OpOverload) -> list[tuple[str, str, bool]]:
    return [(item.name, str(item.type), item.kwarg_only) for item in schema_of(op).arguments if not item.is_out]
