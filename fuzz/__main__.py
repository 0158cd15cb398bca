"""Runs random programs in each mode, and prints those whose results differ from torch's on the CPU."""

import argparse
import faulthandler
import itertools
import time
import warnings

from fuzz.compare import fault_in, shrink
from fuzz.modes import MODES
from fuzz.programs import generate


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="how many programs to run; by default as many as time allows")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    deadline, programs, faults = time.monotonic() + options.seconds, 0, 0
    for seed in itertools.islice(itertools.count(options.first), options.count):
        if time.monotonic() > deadline:
            break
        print(f"seed {seed}", end="\r", flush=True)  # so that a crash can be repeated
        program, programs = generate(seed), programs + 1
        if name := next((name for name in options.modes if fault_in(program, MODES[name])), None):
            faults, small = faults + 1, shrink(program, MODES[name])
            print(f"seed {seed} fails in mode {name}:\n{small}\n{fault_in(small, MODES[name])}\n", flush=True)
    print(f"{programs} programs, {faults} faults")
    return int(faults > 0)


if __name__ == "__main__":
    raise SystemExit(main())
