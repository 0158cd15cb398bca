"""Makes top-level statements independent of each other but for memory, and then makes kernels of them."""

import dataclasses
import itertools

from foothill.kernel import ir, tracing
from foothill.kernel.control import ceil_div, loop, parallel
from foothill.kernel.partition.common import ProgramRewriter, product_of
from foothill.kernel.tiles import from_dim

SHARES = 64  # the tasks of a parallel loop whose count is known only when it runs


def enclose_statements(function: ir.Function) -> ir.Function:
    """Give each top-level statement its own copy of the values that it uses, just before it."""
    values = [node for node in function.body if isinstance(node, ir.Value)]
    body: list[ir.Node] = []
    for statement in (node for node in function.body if not isinstance(node, ir.Value)):
        reached = ir.reachable(list(ir.walk([statement])))
        body += ProgramRewriter().block([*(value for value in values if value in reached), statement])
    return dataclasses.replace(function, body=body)


def spread_loops(function: ir.Function) -> ir.Function:
    """Bring each top-level parallel loop into the form that threads share: alone, and with known counts.

    n = load(x)                         parallel t < 64:
    parallel i < n:           ->          n = load(x)
      ...                                 loop j < ceil((n - t) / 64):  with i = t + 64 * j
    """
    body: list[ir.Node] = []
    for *values, statement in _statements(function):
        if not isinstance(statement, ir.Loop) or not statement.parallel:
            body += [*values, statement]
        elif _has_known_counts(statement):
            nest = _collapsed(statement)
            body.append(dataclasses.replace(nest, body=[*values, *nest.body]))
        else:
            body += _in_shares(values, statement)
    return dataclasses.replace(function, body=body)


def split(function: ir.Function) -> list[ir.Function]:
    """One kernel for each parallel loop and each matrix product, and one for each run of other statements."""
    kernels = []
    for is_alone, run in itertools.groupby(_statements(function), key=lambda nodes: _stands_alone(nodes[-1])):
        for body in run if is_alone else [list(itertools.chain(*run))]:
            reached = ir.reachable(list(ir.walk(body)))
            given = [node for node in reached if isinstance(node, ir.Buffer | ir.Argument)]
            parameters = tuple(node for node in given if not isinstance(node, ir.Local))
            kernels.append(ir.Function(function.name, parameters, body))
    return kernels


def _statements(function: ir.Function) -> list[list[ir.Node]]:
    """Each top-level statement, after the values that stand before it."""
    groups: list[list[ir.Node]] = [[]]
    for node in function.body:
        groups[-1].append(node)
        if not isinstance(node, ir.Value):
            groups.append([])
    return groups[:-1]


def _stands_alone(statement: ir.Node) -> bool:
    return product_of(statement) is not None or (isinstance(statement, ir.Loop) and statement.parallel)


def _has_known_counts(node: ir.Loop) -> bool:
    return all(isinstance(index.count, int) for index in node.indices)


def _collapsed(outer: ir.Loop) -> ir.Loop:
    inner = outer.body[0] if len(outer.body) == 1 else None
    if isinstance(inner, ir.Loop) and inner.parallel and _has_known_counts(inner):
        return _collapsed(dataclasses.replace(outer, indices=outer.indices + inner.indices, body=inner.body))
    return outer


def _in_shares(values: list[ir.Node], original: ir.Loop) -> list[ir.Node]:
    (index,), copier = original.indices, ProgramRewriter()
    with tracing.record() as nodes, tracing.at(original.source):
        blocks = tracing.current().blocks
        for share in parallel(SHARES):
            blocks[-1] += copier.block(values)
            count = from_dim(index.count if isinstance(index.count, int) else copier.copy(index.count))
            for turn in loop(ceil_div(count - share, SHARES)):
                copier.replaced[index] = (share + turn * SHARES).value
                blocks[-1] += copier.block(original.body)
    return nodes
