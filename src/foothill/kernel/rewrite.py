"""What passes share: copying IR with some values replaced, and dropping what nothing uses."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from foothill.kernel import ir

_Node = TypeVar("_Node", bound=ir.Node)
Pass = Callable[[ir.Function], ir.Function]


class Rewriter:
    """Copies a function. A subclass overrides `visit` to put something else in a node's place."""

    def __init__(self) -> None:
        self.replaced: dict[ir.Node, Any] = {}

    def function(self, function: ir.Function) -> ir.Function:
        self.replaced.update((parameter, parameter) for parameter in function.parameters)
        return dataclasses.replace(function, body=self.block(function.body))

    def block(self, block: list[ir.Node]) -> list[ir.Node]:
        return [new for node in block for new in self.visit(node)]

    def visit(self, node: ir.Node) -> list[ir.Node]:
        return [self.copy(node)]

    def copy(self, node: _Node) -> _Node:
        if node not in self.replaced:
            self.replaced[node] = type(node)(**{name: self._content(item) for name, item in vars(node).items()})
        return self.replaced[node]

    def _content(self, item: Any) -> Any:
        if isinstance(item, ir.Node):
            return self.copy(item)
        if type(item) is tuple:
            return tuple(map(self._content, item))
        return self.block(item) if isinstance(item, list) else item


def filtered(block: list[ir.Node], is_kept: Callable[[ir.Node], bool]) -> list[ir.Node]:
    kept = filter(is_kept, block)
    return [dataclasses.replace(n, body=filtered(n.body, is_kept)) if isinstance(n, ir.Compound) else n for n in kept]


def remove_unused(function: ir.Function) -> ir.Function:
    used = ir.reachable([node for node in ir.walk(function.body) if not isinstance(node, ir.Value)])
    return dataclasses.replace(function, body=filtered(function.body, used.__contains__))
