"""Runs random programs, each in one mode, and prints those whose results differ from torch's on the CPU."""

import argparse
import collections
import contextlib
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess

BATCH = 10_000  # programs for one process, which never frees what `gc.freeze` has seen
REPORT_EVERY = 250
OUTCOMES = ("clean", "skipped", "wrong", "raised", "crashed")
Record = tuple[int, str, str, float]  # seed, mode, outcome and CPU seconds


def _start_worker(job: str, *args: object) -> BaseProcess:
    def work() -> None:
        from fuzz import worker  # only a worker needs torch

        getattr(worker, job)(*args)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def _batch(seeds: range, names: Sequence[str] | None) -> Iterator[Record]:
    """It ends early at a crash."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process, running = _start_worker("run_seeds", seeds, names, sender), None
    sender.close()
    try:
        with contextlib.suppress(EOFError):
            while True:
                seed, name, outcome, seconds = receiver.recv()
                running = None if outcome else (seed, name)
                if outcome:
                    yield seed, name, outcome, seconds
        process.join()
    finally:
        process.kill()
    if running:
        print(f"\nseed {running[0]} crashes in mode {running[1]}, with status {process.exitcode}:", flush=True)
        _start_worker("print_shrunk_crash", *running).join()
        yield *running, "crashed", 0.0
    elif process.exitcode:
        raise SystemExit(process.exitcode)


def _records(first: int, end: int, names: Sequence[str] | None) -> Iterator[Record]:
    while first < end:
        for record in _batch(range(first, min(first + BATCH, end)), names):
            first = record[0] + 1
            yield record


def _table(records: Sequence[Record]) -> str:
    by_mode = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: record[1]):
        by_mode[record[1]].append(record)
    rows = [(f"seeds {records[0][0]} to {records[-1][0]}", *OUTCOMES, "CPU ms each")]
    for name, own in (*by_mode.items(), ("all", records)):
        counts = collections.Counter(outcome for _, _, outcome, _ in own)
        milliseconds = round(1000 * sum(seconds for *_, seconds in own) / len(own))
        rows.append((name, *(counts[outcome] for outcome in OUTCOMES), milliseconds))
    return "\n".join(f"{name:28}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10**9, help="how many programs; by default what time allows")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--modes", nargs="+", help="docs/fuzzing.md lists them; by default all")
    options = parser.parse_args()
    deadline, records = time.monotonic() + options.seconds, []
    with contextlib.closing(_records(options.first, options.first + options.count, options.modes)) as pending:
        for record in pending:
            if records and len(records) % REPORT_EVERY == 0:
                print(_table(records), flush=True)
            records.append(record)
            if time.monotonic() > deadline:
                break
    if records:
        print(_table(records))
    return int(any(outcome not in ("clean", "skipped") for _, _, outcome, _ in records))


if __name__ == "__main__":
    raise SystemExit(main())
