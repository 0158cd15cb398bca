"""Runs a range of seeds in a process of its own, which a crash may end."""

import faulthandler
import gc
import os
import random
import resource
import time
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection

import torch

from fuzz.compare import Outcome, judge, shrink
from fuzz.modes import MODES
from fuzz.programs import Program


def run_seeds(seeds: range, names: Sequence[str] | None, parent: Connection) -> None:
    """Sends (seed, mode, None, 0) before each program, and (seed, mode, outcome, CPU seconds) after it."""
    names = names or list(MODES)
    if unknown := set(names) - MODES.keys():
        raise SystemExit(f"the modes are {', '.join(MODES)}, and not {', '.join(unknown)}")
    faulthandler.enable()
    _prepare()
    for seed in seeds:
        if (seed - seeds.start) % 100 == 0:
            gc.freeze()  # or each full collection would walk through all of torch and the caches
        start = time.process_time()
        (name,) = random.Random(f"mode {seed}").choices(names, [MODES[name].share for name in names])
        parent.send((seed, name, None, 0.0))
        outcome = _run(seed, name)
        parent.send((seed, name, outcome.value, time.process_time() - start))


def print_shrunk_crash(seed: int, name: str) -> None:
    """Tries each simpler program in a child process."""

    def crashes(program: Program) -> bool:
        if not (child := os.fork()):
            torch.set_num_threads(_threads(seed))
            judge(program, MODES[name])
            os._exit(0)
        return os.waitpid(child, 0)[1] != 0

    _prepare()
    program = _generate(seed, name)
    print(shrink(program, crashes) if crashes(program) else f"{program}\nIt does not crash by itself.", flush=True)


def _prepare() -> None:
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _threads(seed: int) -> int:
    return random.Random(f"threads {seed}").choice([1] * 8 + [2, 3])


def _generate(seed: int, name: str) -> Program:
    torch.set_num_threads(1)
    return MODES[name].generate(seed)


def _run(seed: int, name: str) -> Outcome:
    mode, program = MODES[name], _generate(seed, name)
    torch.set_num_threads(_threads(seed))
    outcome, reason = judge(program, mode)
    if outcome is Outcome.SKIPPED:
        print(f"seed {seed} is skipped in mode {name}: {reason.splitlines()[0][:150]}", flush=True)
    elif outcome is not Outcome.CLEAN:
        small = shrink(program, lambda simpler: judge(simpler, mode).outcome is outcome)
        print(f"\nseed {seed} fails in mode {name}:\n{small}\n{judge(small, mode).reason or reason}\n", flush=True)
    return outcome
