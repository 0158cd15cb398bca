"""Runs the checks on forked ranks, each check in a new default group: `run_ranks.py FOLDER [PART_OF_A_NAME...]`."""

import json
import multiprocessing
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "FOOTHILL_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
    os.environ.pop(variable, None)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import on_collectives  # noqa: E402
import on_faults  # noqa: E402
import on_fused  # noqa: E402
import on_training  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

from foothill.device import races  # noqa: E402


class Rank(NamedTuple):
    index: int
    size: int
    folder: Path
    threads_alone: int


def run_rank(rank, checks):
    os.environ.update(LOCAL_RANK=str(rank.index), LOCAL_WORLD_SIZE=str(rank.size))
    torch.npu.set_device(rank.index)
    outcomes = {}

    def note(name, outcome):
        outcomes[name] = outcome
        (rank.folder / f"{rank.size}-{rank.index}.json").write_text(json.dumps(outcomes))

    for name, check in checks.items():
        address = f"file://{rank.folder}/{name}-{rank.size}"
        backend = getattr(check, "backend", "hccl")
        dist.init_process_group(backend, address, timedelta(seconds=240), rank.size, rank.index)
        if check is on_faults.check_a_killed_rank_fails_the_others and rank.index == 1:
            note(name, "passed")
        try:
            check(rank)
            note(name, "passed")
        except BaseException:
            note(name, traceback.format_exc())
            print(f"{name}, rank {rank.index} of {rank.size}: {outcomes[name]}", file=sys.stderr, flush=True)
        dist.destroy_process_group()
        races.forget_everything()


def main(folder, *wanted):
    modules = on_collectives, on_fused, on_training, on_faults  # the last check kills a rank
    checks = {name: check for module in modules for name, check in vars(module).items() if name.startswith("check_")}
    checks = {name: check for name, check in checks.items() if not wanted or any(part in name for part in wanted)}
    fork = multiprocessing.get_context("fork")
    for size in (2, 4):
        ranks = [Rank(index, size, Path(folder), torch.get_num_threads()) for index in range(size)]
        processes = [fork.Process(target=run_rank, args=(rank, checks)) for rank in ranks]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
