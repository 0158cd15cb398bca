"""Removes memory that only passes a tile on to later statements of its block, or that nothing reads.

store(m0, exp(load(x)))
store(y, load(m0) * 2)        ->        store(y, exp(load(x)) * 2)
"""

from collections import defaultdict

from foothill.kernel import ir
from foothill.kernel.partition.common import ProgramRewriter, tidied


def forward_temporaries(function: ir.Function) -> ir.Function:
    accesses: dict[ir.Buffer, list[ir.Read | ir.Write]] = defaultdict(list)
    blocks: dict[ir.Node, list[ir.Node]] = {}
    for block in (function.body, *(node.body for node in ir.walk(function.body) if isinstance(node, ir.Compound))):
        blocks |= dict.fromkeys(block, block)
    for node in ir.walk(function.body):
        if isinstance(node, ir.Read | ir.Write) and node.window.buffer not in function.parameters:
            accesses[node.window.buffer].append(node)

    def is_needless(first: ir.Read | ir.Write, *later: ir.Read | ir.Write) -> bool:
        if all(isinstance(node, ir.Write) for node in (first, *later)):
            return True
        return isinstance(first, ir.Store) and all(
            isinstance(node, ir.Load) and blocks[node] is blocks[first] and node.window.same_as(first.window)
            for node in later
        )

    needless = {buffer for buffer, nodes in accesses.items() if is_needless(*nodes)}
    return tidied(function, _Forwarder(needless).block(function.body))


class _Forwarder(ProgramRewriter):
    def __init__(self, needless: set[ir.Buffer]) -> None:
        super().__init__()
        self._needless = needless
        self._stored: dict[ir.Buffer, ir.Value] = {}

    def visit(self, node: ir.Node) -> list[ir.Node]:
        if not isinstance(node, ir.Write | ir.Load) or node.window.buffer not in self._needless:
            return super().visit(node)
        if isinstance(node, ir.Write):
            self._stored[node.window.buffer] = self.copy(node.value)
            return []
        value, shape = self._stored[node.window.buffer], self.copy(node.window).shape
        if value.shape == shape:
            self.replaced[node] = value
            return []
        self.replaced[node] = ir.Rearrange(value.dtype, shape, value, (), source=node.source)  # a scalar filled it
        return [self.replaced[node]]
