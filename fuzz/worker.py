"""Runs a range of seeds in a process of its own, which a crash may end."""

import faulthandler
import gc
import random
import time
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection

import torch

from fuzz.compare import Outcome, judge, shrink
from fuzz.modes import MODES


def run_seeds(seeds: range, names: Sequence[str] | None, parent: Connection) -> None:
    """Sends (seed, mode, None, 0) before each program, and (seed, mode, outcome, CPU seconds) after it."""
    names = names or list(MODES)
    if unknown := set(names) - MODES.keys():
        raise SystemExit(f"the modes are {', '.join(MODES)}, and not {', '.join(unknown)}")
    faulthandler.enable()
    warnings.simplefilter("ignore")
    for seed in seeds:
        if (seed - seeds.start) % 100 == 0:
            gc.freeze()  # or each full collection would walk through all of torch and the caches
        rng, start = random.Random(f"mode {seed}"), time.process_time()
        (name,) = rng.choices(names, [MODES[name].share for name in names])
        parent.send((seed, name, None, 0.0))
        torch.set_num_threads(rng.choice([1] * 8 + [2, 3]))
        mode = MODES[name]
        program = mode.generate(seed)
        outcome, reason = judge(program, mode)
        seconds = time.process_time() - start
        if outcome is Outcome.SKIPPED:
            print(f"seed {seed} is skipped in mode {name}: {reason.splitlines()[0][:150]}", flush=True)
        elif outcome is not Outcome.CLEAN:
            small = shrink(program, mode, outcome)
            print(f"\nseed {seed} fails in mode {name}:\n{small}\n{judge(small, mode).reason or reason}\n", flush=True)
        parent.send((seed, name, outcome.value, seconds))
