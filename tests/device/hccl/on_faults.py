"""Ranks that disagree, stall or die."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def check_a_mismatch_names_the_ranks(rank):
    odd, size = rank.index == 1, rank.size
    others = "rank 0" if size == 2 else "ranks 0, 2, 3"
    mismatches = {
        rf"collective.*{others}: all_reduce\(SUM\) on torch.float32 \[4\]\n  rank 1: barrier": (
            lambda group: dist.barrier(group) if odd else dist.all_reduce(ones(4), group=group)
        ),
        r"collective.*rank 1: all_reduce\(MAX\)": (
            lambda group: dist.all_reduce(ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM, group)
        ),
        r"collective.*rank 1: broadcast\(src=1\)": lambda group: dist.broadcast(ones(4), int(odd), group),
        r"type.*rank 1: all_reduce\(SUM\) on torch.int32": (
            lambda group: dist.all_reduce(ones(4, dtype=torch.int32 if odd else torch.float32), group=group)
        ),
        "size: rank 0 sends 3000000 elements to rank 1, which expects 4": (
            lambda group: dist.all_reduce(ones(4 if odd else 3000000), group=group, async_op=True).wait()
        ),
        r"shape.*rank 1: all_reduce\(SUM\) on torch.float32 \[3, 2\]": (
            lambda group: dist.all_reduce(ones(3, 2) if odd else ones(2, 3), group=group)
        ),
        "size: rank 0 sends 1 elements to rank 1, which expects 2": (
            lambda group: dist.all_to_all_single(
                ones(size + odd), ones(size), [1 + odd] + [1] * (size - 1), None, group
            )
        ),
    }
    for message, call in mismatches.items():
        group = dist.new_group()
        with pytest.raises(dist.DistBackendError, match=f"(?s)the ranks disagree on the {message}"):
            call(group)
        with pytest.raises(dist.DistBackendError, match="after its earlier failure"):
            dist.barrier(group)
    dist.barrier()


def check_synchronize_raises_for_a_failed_call_that_nothing_waited_for(rank):
    dist.all_reduce(ones(4 + rank.index), group=dist.new_group(), async_op=True)
    with pytest.raises(dist.DistBackendError, match="disagree on the size"):
        torch.npu.synchronize()
    with pytest.raises(dist.DistBackendError, match="disagree on the size"):
        dist.all_reduce(ones(4 + rank.index), group=dist.new_group(), async_op=True).wait()
    torch.npu.synchronize()
    dist.barrier()


def check_a_mismatched_send_fails_both_ends(rank):
    group = dist.new_group([rank.size - 2, rank.size - 1])
    if rank.index >= rank.size - 2:
        last = rank.size - 1
        with pytest.raises(
            dist.DistBackendError, match=f"rank {last} sends 5 elements to rank {last - 1}, which expects 3"
        ):
            dist.send(ones(5), last - 1, group) if rank.index == last else dist.recv(ones(3), last, group)
    dist.barrier()


def check_bad_arguments_raise_before_anything_is_sent(rank):
    with pytest.raises(ValueError, match=f"is not {rank.size} parts"):
        dist.all_gather_into_tensor(ones(3), ones(2))
    with pytest.raises(ValueError, match="does not split"):
        dist.all_to_all_single(ones(5), ones(5))
    with pytest.raises(TypeError, match="one type"):
        dist.reduce_scatter_tensor(ones(1, dtype=torch.float16), ones(rank.size))
    with pytest.raises(NotImplementedError, match="PREMUL_SUM"):
        dist.all_reduce(ones(1), dist._make_nccl_premul_sum(0.5))
    with pytest.raises(RuntimeError, match="no recv from any rank"):
        dist.recv(ones(1))
    freed = ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        dist.all_reduce(freed)
    dist.all_reduce(x := ones(1))
    assert x.item() == rank.size


def check_a_stalled_rank_fails_the_others_at_the_timeout(rank):
    group = dist.new_group()
    dist.barrier()
    if rank.index == 0:
        group.set_timeout(timedelta(milliseconds=200))
        with pytest.raises(dist.DistBackendError, match="on rank 0: rank 1 did not join it within the timeout"):
            dist.all_reduce(ones(4), group=group)
    dist.barrier()


def check_a_killed_rank_fails_the_others(rank):
    survivors = dist.new_group([index for index in range(rank.size) if index != 1])
    dist.barrier()
    if rank.index == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match=rf"all_reduce\(SUM\) failed on rank {rank.index}: rank 1 died"):
        dist.all_reduce(ones(100000))
    dist.barrier(survivors)
