"""Weights that are cast before a product, as under autocast.

A lowering packs such an operand like any weight. The cast then moves inside the packing, so it runs only when the
weight has changed.
"""

from collections.abc import Iterator, Sequence

from foothill.graph.nodes import Extern, Need, Node
from foothill.graph.trace import find
from foothill.ops.copy import copy
from foothill.runtime.tape import AtenCall, Derive, KernelCall, Slot, Step, TapeBuilder, View


class WeightCopies:
    def __init__(self) -> None:
        self._pending: dict[Slot, tuple[View, View]] = {}  # the weight and its copy, by the copy's slot

    def put_off(self, node: Node, source: View, target: View) -> bool:
        """Take over the copy that fills the node, if its source is a weight and only lowerings read it."""
        if not source.slot.is_weight or any(need is Need.EAGER for _, need in node.needs):
            return False
        if not all(isinstance(reader, Extern) for reader in node.readers):
            return False
        target.slot.is_weight = True
        self._pending[target.slot] = source, target
        return True

    def supply(self, steps: Sequence[Step]) -> list[Step]:
        """`steps`, with the copies that they read."""
        tape = TapeBuilder()
        for step in steps:
            if isinstance(step, Derive) and step.source.slot in self._pending:
                weight, target = self._pending[step.source.slot]
                copy(inner := TapeBuilder(), weight, target)
                key = (
                    step.key,
                    *((view.dtype, view.shape, view.strides, view.offset) for view in (target, step.source)),
                )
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
