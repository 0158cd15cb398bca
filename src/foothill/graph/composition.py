"""Fused kernels for a function that is written in torch: the eager plan of an operator that is a composition."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from foothill.graph.decompose import borrowed
from foothill.graph.lower import lower_trace
from foothill.graph.options import Options
from foothill.graph.results import Layout
from foothill.graph.shapes import Untraceable
from foothill.graph.trace import find, record, replace
from foothill.ops.registry import COMPOSITIONS, load_lowerings
from foothill.runtime.internals import OpOverload
from foothill.runtime.replay import resolve_device
from foothill.runtime.tape import TapeBuilder, View


def inlined_compositions() -> dict[OpOverload, Callable[..., Any]]:
    """The operators that a fusing trace replaces by their functions."""
    lowerings = load_lowerings()
    return borrowed() | {op: function for op, function in COMPOSITIONS.items() if op not in lowerings}


def lower_composition(
    tape: TapeBuilder, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Add the work of `function(*args, **kwargs)` to the tape, where each view stands for an npu tensor.

    Returns its result with views for tensors, or NotImplemented, having added nothing, if it needs their values.
    Arguments that it writes must not overlap others.
    """
    views, device = find((args, kwargs), View), resolve_device("npu")

    def run(*tensors: torch.Tensor) -> Any:
        pending = iter(tensors)
        positional, named = replace((args, kwargs), View, lambda _: next(pending))
        return function(*positional, **named)

    layouts = [(device, Layout(view.dtype, view.shape, view.strides, 0)) for view in views]
    try:
        with torch.no_grad():
            trace = record(run, layouts, device, inlined_compositions())
    except Untraceable:
        return NotImplemented
    return lower_trace(tape, trace, views, Options())
