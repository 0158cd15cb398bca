"""Checks values, times contenders in turn and prints a table of ratios.

A suite is a module of this package with a `main()` that calls `compare`, once for each table.
"""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Call = Callable[[], Any]

# Relative to the largest magnitude in the expected result, so that sums that cancel are judged fairly.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@dataclass
class Settings:
    """What the command line chose."""

    check_only: bool = False
    only: str = ""
    seconds: float | None = None


settings = Settings()


@dataclass
class Case:
    """One row of a table. The first contender is foothill, and the rest are its peers."""

    name: str
    contenders: Mapping[str, Call]
    expected: Any = None  # what every contender must return; by default, what the first peer returns
    tolerance: float | None = None  # by default, set by the type of the result
    charges: Mapping[str, Call] = field(default_factory=dict)  # a call whose time is added to that contender's
    work: tuple[float, str] | None = None  # of one call, such as (2 * m * n * k / 1e9, "GFLOP"), to show a rate
    peak: tuple[Call, float] | None = (
        None  # a call at the machine's top rate, timed in turn with the others, and its work
    )


def compare(title: str, cases: Iterable[Case], seconds: float = 0.1) -> dict[str, dict[str, float]]:
    """Print one table, timing each contender for about `seconds`. Return seconds a call, by case and contender.

    A ratio is the peer's time over foothill's. Pass a generator, so that one case's tensors are alive at a time.
    """
    print(f"\n## {title} ({torch.get_num_threads()} threads)\n", flush=True)
    results: dict[str, dict[str, float]] = {}
    rates: dict[str, str] = {}
    for case in cases:
        if not selected(f"{title} {case.name}"):
            continue
        check(case)
        if settings.check_only:
            print(f"{case.name}: values agree", flush=True)
            continue
        charges = {f"charge of {name}": call for name, call in case.charges.items()}
        peak = {"peak": case.peak[0]} if case.peak else {}
        times = measure({**case.contenders, **charges, **peak}, settings.seconds or seconds)
        results[case.name] = {name: times[name] + times.get(f"charge of {name}", 0) for name in case.contenders}
        if case.work:
            rate = case.work[0] / next(iter(times.values()))
            share = f", {rate * times['peak'] / case.peak[1]:4.0%} of peak" if case.peak else ""
            rates[case.name] = f"{rate:.1f} {case.work[1]}/s{share}"
    if results:
        print_table(_rows(results, rates))
    return results


def selected(name: str) -> bool:
    """Whether the command line asks for a case, for a suite whose cases are costly to make."""
    return settings.only in name


def check(case: Case) -> None:
    """Run each contender once, which also warms its caches, and raise if one returns other values."""
    returned = {name: tree_leaves(call()) for name, call in case.contenders.items()}
    expected = list(returned.values())[1] if case.expected is None else tree_leaves(case.expected)
    for name, leaves in returned.items():
        for got, want in zip(leaves, expected, strict=True):
            if not _agrees(got, want, case.tolerance):
                raise AssertionError(f"{case.name}: {name} returned {got}, not {want}")


def measure(calls: Mapping[str, Call], seconds: float = 0.1, rounds: int = 7) -> dict[str, float]:
    """The median seconds that each call takes. They take turns, so that a drift in the machine's speed hits all."""
    repeats = {name: _repeats_to_fill(call, seconds / rounds) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    spent = dict.fromkeys(calls, 0.0)
    gc.disable()
    try:
        for turn in range(rounds):
            for name, call in calls.items():
                if turn < 3 or spent[name] < 2 * seconds:
                    elapsed = _time(call, repeats[name])
                    samples[name].append(elapsed / repeats[name])
                    spent[name] += elapsed
    finally:
        gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}


def print_table(rows: list[list[str]]) -> None:
    """Print Markdown. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|", flush=True)


def duration(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} µs"


def _agrees(got: Any, want: Any, tolerance: float | None) -> bool:
    if not isinstance(got, torch.Tensor):
        return got == want
    got, want = got.detach().cpu(), want.detach().cpu()
    if got.shape != want.shape:
        return False
    if not got.is_floating_point() or got.numel() == 0:
        return torch.equal(got, want)
    scale = want.nan_to_num(0, 0, 0).abs().max().item()
    allowed = scale * (_TOLERANCES[got.dtype] if tolerance is None else tolerance)
    return torch.allclose(got.double(), want.double(), rtol=0, atol=allowed, equal_nan=True)


def _time(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - start


def _repeats_to_fill(call: Call, seconds: float) -> int:
    repeats = 1
    while (elapsed := _time(call, repeats)) < seconds / 4:
        repeats *= 4
    return max(1, round(repeats * seconds / elapsed))


def _rows(results: dict[str, dict[str, float]], rates: dict[str, str]) -> list[list[str]]:
    ours, *peers = dict.fromkeys(name for times in results.values() for name in times)
    ratios: dict[str, dict[str, float]] = {}
    for case, times in results.items():
        ratios[case] = {peer: times[peer] / times[ours] for peer in peers if peer in times}
        ratios[case]["best peer"] = min(ratios[case].values())
    columns = [*peers, "best peer"] if len(peers) > 1 else peers

    rows = [["case", ours, "rate", *(f"vs {column}" for column in columns)]]
    for case, times in results.items():
        cells = [f"{ratios[case][column]:.2f}×" if column in ratios[case] else "-" for column in columns]
        rows.append([case, duration(times[ours]), rates.get(case, ""), *cells])
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        values = [summary([row[column] for row in ratios.values() if column in row]) for column in columns]
        rows.append([label, "", "", *(f"{value:.2f}×" for value in values)])
    return rows if rates else [row[:2] + row[3:] for row in rows]
