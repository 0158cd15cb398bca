"""Common work on small, large and awkward operands, through each interface, beside eager torch on the CPU."""

import inspect
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from mindiesd.compilation import MindieSDBackend

from benchmarks import _breadth_front_ends as front_ends
from benchmarks import harness
from benchmarks._breadth_front_ends import Work
from benchmarks._breadth_work import SIZES, WORK, operand
from benchmarks.harness import Call, Case
from benchmarks.pypto_kernels import tutorial

SLOW = True
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INTERFACES = ("eager", "compiled", "captured")
ALLOWED_SHARE, ALLOWED_SECONDS = 0.1, 3e-6


class Cell(NamedTuple):
    ours: float
    theirs: float

    @property
    def is_slow(self) -> bool:
        return self.ours - self.theirs > max(ALLOWED_SHARE * self.theirs, ALLOWED_SECONDS)


def main() -> None:
    print(f"\n## Breadth ({torch.get_num_threads()} threads)\n")
    cells: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for family, case in _cases():
        if not harness.settings.check_only:
            for interface, cell in _timed(case).items():
                cells[family][interface].append(cell)
    if cells:
        _summarise(cells)


def _cases() -> Iterator[tuple[str, Case]]:
    for work, size, dtype in itertools.chain(_torch_work(), _front_end_work()):
        for direction in ("forward", "backward")[: 1 + work.has_gradient]:
            title = f"{work.family}: {work.name}, {size}, {str(dtype).removeprefix('torch.')}, {direction}"
            if harness.selected(title):
                yield f"{work.family}, {direction}", _case(title, work, direction == "backward")


def _torch_work() -> Iterator[tuple[Work, str, torch.dtype]]:
    """Each function meets each size, and the types take turns."""
    functions = [(family, *item) for family, members in WORK.items() for item in members.items()]
    for (i, (family, name, function)), (j, size) in itertools.product(enumerate(functions), enumerate(SIZES)):
        dtype, parameters = DTYPES[(i + j) % len(DTYPES)], inspect.signature(function).parameters
        operands = tuple(operand(key, SIZES[size], dtype) for key in parameters)
        has_gradient = function(*(tensor.to("meta") for tensor in operands)).is_floating_point()
        yield Work(family, name, function, function, operands, has_gradient), size, dtype


def _front_end_work() -> Iterator[tuple[Work, str, torch.dtype]]:
    kernels = tutorial()
    for size, dtype in zip(front_ends.SIZES, itertools.cycle(DTYPES[1:]), strict=False):
        for work in front_ends.work(size, dtype, kernels):
            yield work, size, dtype


def _case(name: str, work: Work, backward: bool) -> Case:
    """Backward includes its forward. The compiled peer runs torch's kernels behind the same Dynamo and autograd."""
    torch._dynamo.reset()
    seed = torch.randn_like(work.formula(*work.operands)) if backward else torch.empty(0)
    copies = {device: [tensor.to(device).detach() for tensor in (*work.operands, seed)] for device in ("cpu", "npu")}

    def call(function: Callable[..., Any], device: str) -> Call:
        *inputs, weights = copies[device]
        if not backward:
            return partial(function, *inputs)
        leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
        return lambda: torch.autograd.grad(function(*inputs), leaves, weights)

    eager = call(work.ours, "npu")
    contenders = {
        "eager": eager,
        "CPU": call(work.formula, "cpu"),
        "compiled": call(_compiled(work.ours, MindieSDBackend()), "npu"),
        "compiled CPU": call(_compiled(work.formula, "aot_eager" if backward else "eager"), "cpu"),
        "captured": _captured(eager),
    }
    # torch's own half-type kernels round as they add, so the bound is loose. The tests hold the tight ones.
    case = Case(name, contenders, tolerance=1e-3 if work.operands[0].dtype == torch.float32 else 0.25)
    try:
        harness.check(case)
    except AssertionError:  # a few of them miss even that, and then float64 decides
        copies["cpu"] = [tensor.detach().double() if tensor.is_floating_point() else tensor for tensor in copies["cpu"]]
        harness.check(Case(name, {key: contenders[key] for key in INTERFACES}, call(work.formula, "cpu")()))
    return case


def _compiled(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    """Dynamo caches by code object, so each contender gets a copy: none then pays for another's guards."""

    def call(*operands: torch.Tensor) -> Any:
        return function(*operands)

    call.__code__ = call.__code__.replace()
    return torch.compile(call, backend=backend, dynamic=False)


def _captured(call: Call) -> Call:
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = call()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def _timed(case: Case) -> dict[str, Cell]:
    """A short run is noisy, so a case that looks slow is timed again for longer, and that figure stands."""
    for lengthening in (1, 5):
        times = harness.measure(case.contenders, lengthening * (harness.settings.seconds or 0.015))
        cells = {name: Cell(times[name], times.get(f"{name} CPU", times["CPU"])) for name in INTERFACES}
        if not any(cell.is_slow for cell in cells.values()):
            break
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
