"""Checks that IR is well formed, as traced and after each pass."""

from foothill.kernel import ir


def verify(function: ir.Function) -> None:
    count = sum(1 for _ in ir.walk(function.body))
    if count > ir.MOST_NODES:
        raise ir.KernelError(f"kernel {function.name} has {count:,} operations, and the limit is {ir.MOST_NODES:,}")
    _verify_block(function.body, set(function.parameters))


def _verify_block(block: list[ir.Node], visible: set[ir.Node]) -> None:
    for node in block:
        inner = set(visible) if isinstance(node, ir.Loop | ir.When) else visible
        if isinstance(node, ir.Loop):
            for index in node.indices:
                _verify_references(index, node, visible)
            inner.update(node.indices)
        _verify_references(node, node, inner)
        _verify_shapes(node)
        if isinstance(node, ir.Compound):
            _verify_block(node.body, inner)
        visible.add(node)


def _verify_references(node: ir.Node, user: ir.Node, visible: set[ir.Node]) -> None:
    pending = list(ir.references(node))
    while pending:
        named = pending.pop()
        if named in visible:
            continue
        if ir.has_place(named) or isinstance(named, ir.Index | ir.Argument) or type(named) is ir.Buffer:
            raise ir.KernelError("a value is used outside the loop, condition or kernel that made it", user.source)
        visible.add(named)
        pending.extend(ir.references(named))


def _verify_shapes(node: ir.Node) -> None:
    if isinstance(node, ir.Write) and node.value.dtype != node.window.buffer.dtype:
        raise ir.KernelError(f"{node.value.dtype} is stored to {node.window.buffer.dtype} memory", node.source)
    if isinstance(node, ir.Store | ir.Pointwise | ir.Gather):
        shape = node.window.shape if isinstance(node, ir.Store) else node.shape
        if any(operand.shape not in ((), shape) for operand in ir.operands(node)):
            raise ir.KernelError("an operand has another shape than its operation", node.source)
