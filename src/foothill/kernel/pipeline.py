"""Running a target's passes, and what FOOTHILL_DEBUG shows of them."""

import os
import sys
from collections.abc import Sequence

from foothill.kernel import ir
from foothill.kernel.printer import show
from foothill.kernel.rewrite import Pass
from foothill.kernel.verify import verify

_DEBUG_STAGES = ("ir", "passes", "llvm", "asm", "triton")


def run_passes(function: ir.Function, passes: Sequence[Pass]) -> ir.Function:
    stages = debug_stages()
    if "ir" in stages:
        print(show(function), file=sys.stderr)
    for run in passes:
        function = run(function)
        verify(function)
        if "passes" in stages:
            print(f"# after {run.__name__}\n{show(function)}", file=sys.stderr)
    return function


def debug_stages() -> Sequence[str]:
    setting = os.environ.get("FOOTHILL_DEBUG", "")
    stages = {"": [], "0": [], "1": ["ir", "asm", "triton"]}.get(setting, setting.split(","))
    if unknown := set(stages) - set(_DEBUG_STAGES):
        raise ir.KernelError(
            f"FOOTHILL_DEBUG takes 1 or a list of {', '.join(_DEBUG_STAGES)}, not {', '.join(unknown)}"
        )
    return stages
