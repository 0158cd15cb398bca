"""IR as text, for people and for the cache's key."""

import dataclasses
from typing import Any

import torch

from foothill.kernel import ir


def show(function: ir.Function) -> str:
    """All that shapes the kernel's code, and nothing else: no source positions."""
    printer = _Printer()
    parameters = ", ".join(f"{printer.name(p)}: {printer.text(p.dtype)}" for p in function.parameters)
    printer.lines.append(f"kernel {function.name}({parameters}):")
    printer.block(function.body)
    return "\n".join(printer.lines)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[ir.Node, str] = {}
        self.lines: list[str] = []
        self.depth = 0

    def name(self, node: ir.Node) -> str:
        prefix = "m" if isinstance(node, ir.Buffer) else "i" if isinstance(node, ir.Index) else "v"
        return self.names.setdefault(node, f"{prefix}{len(self.names)}")

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def block(self, block: list[ir.Node]) -> None:
        self.depth += 1
        for node in block:
            if isinstance(node, ir.Loop):
                ranges = ", ".join(f"{self.name(index)} < {self.text(index.count)}" for index in node.indices)
                self.line(f"{'parallel' if node.parallel else 'loop'} {ranges}:")
            elif isinstance(node, ir.Value):
                self.define(node)
            else:
                self.line(self.call(node) + (":" if isinstance(node, ir.Compound) else ""))
            if isinstance(node, ir.Compound):
                self.block(node.body)
        self.depth -= 1

    def define(self, node: ir.Value | ir.Buffer) -> None:
        shape = self.text(node.shape) if isinstance(node, ir.Value) and node.shape else ""
        call = self.call(node)
        self.line(f"{self.name(node)}: {self.text(node.dtype)}{shape} = {call}")

    def call(self, node: ir.Node) -> str:
        hidden = {"source", "body", "name"} | ({"dtype", "shape"} if isinstance(node, ir.Value | ir.Buffer) else set())
        parts = [self.text(getattr(node, field.name)) for field in dataclasses.fields(node) if field.name not in hidden]
        return f"{type(node).__name__.lower()}({', '.join(parts)})"

    def text(self, item: Any) -> str:
        if isinstance(item, ir.Constant):
            return f"{self.text(item.dtype)}({item.value!r})"
        if isinstance(item, ir.Window):
            return self.call(item)
        if isinstance(item, ir.Value | ir.Buffer):
            if item not in self.names:
                self.define(item)
            return self.names[item]
        if isinstance(item, tuple):
            return f"[{', '.join(map(self.text, item))}]"
        return str(item).removeprefix("torch.") if isinstance(item, torch.dtype) else str(item)
