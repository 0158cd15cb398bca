"""Common work on sizes that no kernel was tuned to, through each interface, beside eager torch on the CPU."""

import inspect
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from mindiesd.compilation import MindieSDBackend

from benchmarks import harness
from benchmarks._breadth_work import SIZES, WORK, operand
from benchmarks.fusion import compiled
from benchmarks.harness import Call, Case

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
INTERFACES = ("eager", "compiled", "captured")
ALLOWED_SHARE, ALLOWED_SECONDS = 0.1, 3e-6


class Cell(NamedTuple):
    name: str
    ours: float
    theirs: float

    @property
    def is_slow(self) -> bool:
        return self.ours - self.theirs > max(ALLOWED_SHARE * self.theirs, ALLOWED_SECONDS)


def main() -> None:
    print(f"\n## Breadth ({torch.get_num_threads()} threads)\n")
    cells: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for family, case in _cases():
        harness.check(case)
        if not harness.settings.check_only:
            for interface, cell in _timed(case).items():
                cells[family][interface].append(cell)
    if cells:
        _summarise(cells)


def _cases() -> Iterator[tuple[str, Case]]:
    """Each function meets each size, and the types take turns."""
    functions = [(family, *item) for family, members in WORK.items() for item in members.items()]
    for (i, (family, name, function)), (j, size) in itertools.product(enumerate(functions), enumerate(SIZES)):
        type_name = list(DTYPES)[(i + j) % len(DTYPES)]
        for direction in ("forward", "backward"):
            if not harness.selected(title := f"{family}: {name}, {size}, {type_name}, {direction}"):
                continue
            tensors = [operand(key, SIZES[size], DTYPES[type_name]) for key in inspect.signature(function).parameters]
            if direction == "forward" or function(*tensors).is_floating_point():
                yield f"{family}, {direction}", _case(title, function, tensors, direction == "backward")


def _case(name: str, function: Callable[..., torch.Tensor], tensors: list[torch.Tensor], backward: bool) -> Case:
    """Backward includes its forward. The compiled peer runs torch's kernels behind the same Dynamo and autograd."""
    torch._dynamo.reset()
    seed = torch.randn_like(function(*tensors)) if backward else torch.empty(0)
    copies = {device: [tensor.to(device).detach() for tensor in (*tensors, seed)] for device in ("cpu", "npu")}

    def call(function: Callable[..., torch.Tensor], device: str) -> Call:
        *inputs, weights = copies[device]
        if not backward:
            return partial(function, *inputs)
        leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
        return lambda: torch.autograd.grad(function(*inputs), leaves, weights)

    eager = call(function, "npu")
    contenders = {
        "eager": eager,
        "CPU": call(function, "cpu"),
        "compiled": call(compiled(function, MindieSDBackend()), "npu"),
        "compiled CPU": call(compiled(function, "aot_eager" if backward else "eager"), "cpu"),
        "captured": _captured(eager),
    }
    # torch's own half-type kernels round as they add, so the bound is loose. The tests hold the tight ones.
    return Case(name, contenders, tolerance=1e-3 if tensors[0].dtype == torch.float32 else 0.25)


def _captured(call: Call) -> Call:
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = call()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def _timed(case: Case) -> dict[str, Cell]:
    times = harness.measure(case.contenders, harness.settings.seconds or 0.02)
    cells = {name: Cell(case.name, times[name], times.get(f"{name} CPU", times["CPU"])) for name in INTERFACES}
    ratios = (f"{name} {cell.theirs / cell.ours:.2f}×{' (slow)' * cell.is_slow}" for name, cell in cells.items())
    print(f"{case.name}: CPU {harness.duration(times['CPU'])}", *ratios, sep=", ", flush=True)
    return cells


def _summarise(cells: dict[str, dict[str, list[Cell]]]) -> None:
    def summary(members: list[Cell]) -> str:
        mean = statistics.geometric_mean(cell.theirs / cell.ours for cell in members)
        return f"{mean:.2f}×, {sum(cell.is_slow for cell in members)} of {len(members)}"

    rows = [["geometric mean, and slow cases", *INTERFACES]]
    rows += [[family, *(summary(row[name]) for name in INTERFACES)] for family, row in cells.items()]
    rows.append(["all", *(summary([cell for row in cells.values() for cell in row[name]]) for name in INTERFACES)])
    print()
    harness.print_table(rows)
