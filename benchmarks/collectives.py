"""hccl on npu tensors against plain gloo on CPU tensors, between processes of this machine."""

import os
import statistics
import tempfile
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401

from benchmarks import harness

SIZES = {"4 KB": 4 << 10, "1 MB": 1 << 20, "4 MB": 4 << 20, "32 MB": 32 << 20}  # of a call's larger tensor
ROUNDS = 7


def calls(x, group):
    """Each collective, with the tensor that it fills."""
    part, other, reduced, sent = x.chunk(dist.get_world_size())[0].clone(), x.clone(), x.clone(), x.clone()
    summed, scattered = x.clone(), part.clone()
    return {
        "all_reduce": (partial(dist.all_reduce, summed, group=group), summed),
        "all_reduce, async": (lambda: dist.all_reduce(reduced, group=group, async_op=True).wait(), reduced),
        "all_gather": (partial(dist.all_gather_into_tensor, other, part, group), other),
        "reduce_scatter": (partial(dist.reduce_scatter_tensor, scattered, x, group=group), scattered),
        "all_to_all": (partial(dist.all_to_all_single, other, x, group=group), other),
        "broadcast": (partial(dist.broadcast, sent, 0, group), sent),
    }


def measure(contenders, repeats, gloo):
    """The median seconds a call. Every rank must make the same calls, so their number is fixed beforehand."""
    samples = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for call, times in zip(contenders, samples, strict=True):
            dist.barrier(gloo)
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            dist.barrier(gloo)
            times.append((time.perf_counter() - start) / repeats)
    return map(statistics.median, samples)


def run_rank(rank, ranks, folder, check_only):
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/store", world_size=ranks, rank=rank)
    gloo = dist.new_group(backend="gloo")
    warnings.simplefilter("ignore", FutureWarning)  # torch 2.13 renamed the tensor forms
    rows = [["case", "foothill", "rate", "vs gloo"]]
    for label, nbytes in SIZES.items():
        x = torch.randn(nbytes // 4, generator=torch.Generator().manual_seed(rank))
        theirs = calls(x, gloo)
        for name, (call, result) in calls(x.npu(), None).items():
            peer, expected = theirs[name]
            for tensor, run in ((result, call), (expected, peer)):
                tensor.copy_(x[: len(tensor)])
                run()
            torch.testing.assert_close(result.cpu(), expected)
            if not check_only:
                ours, plain = measure([call, peer], min(40, max(1, (64 << 20) // nbytes // ranks)), gloo)
                rate = f"{nbytes / ours / 1e9:.2f} GB/s"
                rows.append([f"{name}, {label}", harness.duration(ours), rate, f"{plain / ours:.2f}×"])
    if rank == 0:
        print("values agree") if check_only else harness.print_table(rows)
    dist.destroy_process_group()


def main():
    for ranks in (2, 4):
        if harness.selected(title := f"Collectives on {ranks} ranks"):
            print(f"\n## {title}\n", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(run_rank, (ranks, folder, harness.settings.check_only), ranks)
