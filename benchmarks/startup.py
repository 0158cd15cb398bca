"""What being installed adds to starting Python, and what `import torch_npu` adds to `import torch`."""

import statistics
import subprocess
import sys

from benchmarks.harness import duration, print_table, settings

# -S leaves site out, so that the program can time the line of foothill.pth by itself.
_PTH_LINE = "import site, sys; sys.path[:0] = {path!r}", "import foothill.activation; foothill.activation.install()"


def main() -> None:
    rounds = 1 if settings.check_only else 5
    rows = [["step", "adds"]]
    for name, flags, before, timed in (
        ("foothill.pth, at each start of Python", ["-S"], _PTH_LINE[0].format(path=sys.path), _PTH_LINE[1]),
        ("import torch_npu, after import torch", [], "import torch", "import torch_npu"),
    ):
        program = f"{before}\nfrom time import perf_counter as now\nstart = now()\n{timed}\nprint(now() - start)"
        times = [float(subprocess.check_output([sys.executable, *flags, "-c", program])) for _ in range(rounds)]
        rows.append([name, duration(statistics.median(times))])
    print("\n## Start-up, with warm caches\n")
    print_table(rows)
