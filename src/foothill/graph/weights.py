"""Weights that are cast before a product, as under autocast.

A lowering packs such an operand like any weight. The cast then moves inside the packing, so it runs only when the
weight has changed.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from foothill.graph.nest import Nest
from foothill.graph.nodes import Extern, Need, Node
from foothill.graph.trace import find
from foothill.ops.copy import copy
from foothill.runtime.tape import AtenCall, Derive, KernelCall, Slot, Step, TapeBuilder, View


class WeightCopies:
    def __init__(self) -> None:
        self._pending: dict[Slot, tuple[View, View]] = {}  # the weight and its copy, by the copy's slot

    def put_off(self, node: Node, nest: Nest) -> bool:
        """Take over the nest, if it copies a weight for lowerings alone."""
        if not nest.is_copy() or node.has_fixed_layout or not nest.loads[0].slot.is_weight:  # type: ignore[union-attr]
            return False
        if not all(isinstance(reader, Extern) for reader in node.readers) or any(
            n is Need.EAGER for _, n in node.needs
        ):
            return False
        target = nest.view(nest.store)
        target.slot.is_weight = True
        self._pending[target.slot] = nest.view(nest.loads[0]), target
        return True

    def supply(self, steps: Sequence[Step]) -> list[Step]:
        """`steps`, with the copies that they read."""
        tape = TapeBuilder()
        for step in steps:
            if isinstance(step, Derive) and step.source.slot in self._pending:
                weight, target = self._pending[step.source.slot]
                copy(inner := TapeBuilder(), weight, target)
                key = (step.key, *(dataclasses.replace(view, slot=None) for view in (target, step.source)))  # type: ignore[arg-type]
                tape.steps.append(Derive(weight, key, step.target, (*inner.steps, *step.steps)))
                continue
            for view in _operands(step) if self._pending else ():
                if view.slot in self._pending:
                    copy(tape, *self._pending.pop(view.slot))
            tape.steps.append(step)
        return tape.steps


def _operands(step: Step) -> Iterator[View]:
    if isinstance(step, KernelCall | AtenCall):
        yield from find((step.args, getattr(step, "kwargs", None)), View)
    else:
        for inner in step.steps:
            yield from _operands(inner)
