"""Matrix products of tiles."""

from foothill.kernel import ir
from foothill.kernel.llvm.evaluate import Evaluator


def emit_dot(code: Evaluator, target: ir.Window, dot: ir.Dot) -> None:
    raise ir.KernelError("the LLVM target has no dot yet", dot.source)
