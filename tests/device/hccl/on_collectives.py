"""Each collective against its formula. Every rank can make every rank's input, from a seed."""

import itertools
import os
import random
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_npu
from torch.distributed import ReduceOp

from foothill.card import chips
from foothill.runtime.storage import write_count

FORMULAS = {
    ReduceOp.SUM: torch.sum,
    ReduceOp.AVG: torch.mean,
    ReduceOp.PRODUCT: torch.prod,
    ReduceOp.MIN: torch.amin,
    ReduceOp.MAX: torch.amax,
}
TYPES = torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int16, torch.int32, torch.int64


def inputs(rank, *shape, dtype=torch.float32):
    """One row for each rank."""
    values = torch.randn(rank.size, *shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.clamp(-3, 3).to(dtype)


def empty(*shape, dtype=torch.float32):
    return torch.full(shape, 77, dtype=dtype).npu()


def same(got, expected):
    assert got.is_npu
    torch.testing.assert_close(got.cpu(), expected.to(got.dtype))


def check_each_rank_has_a_device_and_a_share_of_the_cores(rank):
    assert (torch.npu.device_count(), empty(1).device.index) == (rank.size, rank.index)
    assert torch.get_num_threads() == max(1, rank.threads_alone // rank.size)
    assert dist.get_backend() == "hccl" and dist.is_hccl_available()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))


def check_the_default_group_serves_npu_and_the_cpu(rank):
    for x in (torch.ones(3), torch.ones(3).npu()):
        dist.all_reduce(x)
        assert x.tolist() == [rank.size] * 3
    dist.barrier()


check_the_default_group_serves_npu_and_the_cpu.backend = None


def check_ranks_on_one_machine_need_no_setting_to_meet(rank):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=""):
        group = dist.new_group()
    dist.all_reduce(x := torch.ones(1).npu(), group=group)
    assert x.item() == rank.size
    dist.barrier()


def check_a_group_bound_to_a_device(rank):
    dist.barrier()
    dist.destroy_process_group()
    address, device = f"file://{rank.folder}/bound-{rank.size}", torch.device("npu", rank.index)
    dist.init_process_group("cpu:gloo,npu:hccl", address, world_size=rank.size, rank=rank.index, device_id=device)
    dist.all_reduce(x := torch.ones(1).npu(), group=dist.new_group())
    assert x.item() == rank.size
    with pytest.raises(RuntimeError, match="splitting|device type cuda"):  # torch 2.11 splits only for CUDA
        dist.split_group(split_ranks=[[0, 1]])
    dist.barrier()


def check_reductions(rank):
    for (op, formula), dtype in itertools.product(FORMULAS.items(), TYPES):
        whole = inputs(rank, rank.size, 5, dtype=dtype)
        expected = formula(whole.double(), 0)
        x, to_one, part = whole[rank.index].npu(), whole[rank.index].npu(), empty(5, dtype=dtype)
        dist.reduce_scatter_tensor(part, x.view(-1), op)
        same(part, expected[rank.index])
        same(x, whole[rank.index])
        dist.all_reduce(x, op)
        same(x, expected)
        dist.reduce(to_one, 1, op)
        same(to_one, expected if rank.index == 1 else whole[rank.index])


def check_sizes_around_each_change_of_method(rank):
    for count in (0, 1, 3, 8192, 8193, (1 << 20) + 3, (rank.size << 20) + 1):
        x = (torch.arange(count) % 1000 * (rank.index + 1.0)).npu()
        dist.all_reduce(x)
        assert torch.equal(x.cpu(), torch.arange(count) % 1000 * float(sum(range(rank.size + 1))))


def check_half_types_round_once(rank):
    x = torch.full((4,), 60000.0).half().npu()
    dist.all_reduce(x, ReduceOp.AVG)
    same(x, torch.full((4,), 60000.0))
    whole = inputs(rank, 20000, dtype=torch.bfloat16)
    dist.all_reduce(x := whole[rank.index].npu())
    assert torch.equal(x.cpu(), sum(whole.float()).bfloat16())


def check_flags_and_the_types_of_the_950(rank):
    flags = torch.tensor([True, False, rank.index == 1]).npu()
    dist.all_reduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 0, 1]
    with chips.use("950"):
        large = torch.tensor([(1 << 63) + 5 if rank.index else 7], dtype=torch.uint64).npu()
        dist.all_reduce(large, ReduceOp.MAX)
        assert large.cpu().tolist() == [(1 << 63) + 5]


def check_movement(rank):
    me, size = rank.index, rank.size
    for dtype, root in zip((torch.float16, torch.float64, torch.bool), itertools.cycle(range(size))):
        whole = inputs(rank, size, 3, dtype=dtype)
        x = whole[me].npu()
        dist.all_gather_into_tensor(joined := empty(size * size, 3, dtype=dtype), x)
        same(joined, whole.flatten(0, 1))
        dist.all_gather(parts := [empty(size, 3, dtype=dtype) for _ in range(size)], x)
        same(torch.stack(parts), whole)
        dist.all_to_all_single(turned := empty(size, 3, dtype=dtype), x)
        same(turned, whole[:, me])
        parts = [empty(size, 3, dtype=dtype) for _ in range(size)] if me == root else None
        dist.gather(x, parts, root)
        if me == root:
            same(torch.stack(parts), whole)
        dist.scatter(row := empty(3, dtype=dtype), list(x) if me == root else None, root)
        same(row, whole[root, me])
        dist.broadcast(x, root)
        same(x, whole[root])


def check_uneven_forms(rank):
    me, size, generator = rank.index, rank.size, random.Random(0)
    for _ in range(8):
        rows = [[generator.randrange(4) for _ in range(size)] for _ in range(size)]
        blocks = [
            [inputs(rank, count, 2)[source] + target for target, count in enumerate(rows[source])]
            for source in range(size)
        ]
        mine = [blocks[source][me] for source in range(size)]
        counts = list(map(len, mine))
        dist.all_to_all_single(got := empty(sum(counts), 2), torch.cat(blocks[me]).npu(), counts, rows[me])
        same(got, torch.cat(mine))
        dist.all_to_all(parts := [empty(count, 2) for count in counts], [block.npu() for block in blocks[me]])
        same(torch.cat(parts), torch.cat(mine))

        torch_npu.distributed.all_gather_into_tensor_uneven(got := empty(sum(rows[0]), 2), blocks[0][me].npu(), rows[0])
        same(got, torch.cat(blocks[0]))
        whole = inputs(rank, sum(rows[0]), 2)
        torch_npu.distributed.reduce_scatter_tensor_uneven(got := empty(rows[0][me], 2), whole[me].npu(), rows[0])
        same(got, whole.sum(0).split(rows[0])[me])


def check_in_place_and_coalesced_forms(rank):
    whole = inputs(rank, rank.size, 6)
    x = whole[rank.index].npu()
    dist.reduce_scatter_tensor(x[rank.index], x.view(-1))
    dist.all_gather_into_tensor(x.view(-1), x[rank.index])
    same(x, whole.sum(0))
    pair = [whole[rank.index].npu(), whole[rank.index, :, :2].npu()]
    for got, expected in zip(
        functional.all_reduce_coalesced(pair, "max", dist.group.WORLD), (whole, whole[..., :2]), strict=True
    ):
        same(got + 0, expected.amax(0))
    same(functional.all_gather_into_tensor_coalesced(pair, dist.group.WORLD)[1] + 0, whole[..., :2].flatten(0, 1))
    scattered = functional.reduce_scatter_tensor_coalesced(pair, "sum", [0, 0], dist.group.WORLD)
    same(scattered[0][0] + 0, whole.sum(0)[rank.index])
    scattered[1].wait()


def check_point_to_point(rank):
    whole = inputs(rank, 300000)
    after, before = (rank.index + 1) % rank.size, (rank.index - 1) % rank.size
    x, got, short = whole[rank.index].npu(), empty(300000), empty(2)
    calls = [
        (dist.isend, x, after),
        (dist.isend, x[5:7], after),
        (dist.irecv, got, before),
        (dist.irecv, short, before),
    ]
    works = dist.batch_isend_irecv([dist.P2POp(*call) for call in calls])
    dist.barrier()  # a collective may pass them
    for work in works:
        work.wait()
    same(got, whole[before])
    same(short, whole[before, 5:7])
    if rank.index == 0:
        dist.send(x[:2], 1)
    elif rank.index == 1:
        assert dist.recv(short, 0) == 0
        same(short, whole[0, :2])


def check_objects_and_subgroups(rank):
    everyone = [None] * rank.size
    dist.all_gather_object(everyone, {"text": "x" * rank.index})
    assert everyone == [{"text": "x" * index} for index in range(rank.size)]
    dist.broadcast_object_list(message := [rank.index], 1)
    dist.scatter_object_list(share := [None], list("abcd"[: rank.size]), 0)
    assert (message, share) == ([1], ["abcd"[rank.index]])
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 200}
    groups = [dist.new_group(list(range(start, rank.size, 2)), pg_options=options) for start in (0, 1)]
    members, x = range(rank.index % 2, rank.size, 2), torch.tensor([rank.index + 1.0]).npu()
    dist.all_reduce(x, group=groups[rank.index % 2])
    dist.broadcast(x, members[-1], group=groups[rank.index % 2])
    assert x.item() == sum(members) + len(members)


def check_async_calls_return_before_the_other_ranks_join(rank):
    gate = dist.new_group(backend="gloo")
    whole = inputs(rank, 4)
    x, y = whole[rank.index].npu(), whole[rank.index].npu()
    if rank.index:
        dist.barrier(gate)
    first, second = dist.all_reduce(x, async_op=True), dist.broadcast(y, 1, async_op=True)
    if not rank.index:
        assert not first.is_completed()
        with pytest.raises(dist.DistBackendError, match="did not finish within"):
            first.wait(timedelta(milliseconds=10))
        dist.barrier(gate)
    same(first.get_future().then(lambda future: future.value()[0] * 2).wait(), whole.sum(0) * 2)
    torch.npu.synchronize()
    assert first.is_completed() and second.is_completed()
    same(y, whole[1])


def check_private_formats_and_write_counts(rank):
    whole = inputs(rank, 20, 40, dtype=torch.float16)
    for is_async in (False, True):
        x = torch_npu.npu_format_cast(whole[rank.index].npu(), 29) if rank.index else whole[0].npu()
        same(x + 0, whole[rank.index])  # which leaves a plain copy on the storage
        before = write_count(x)
        dist.all_reduce(x, async_op=is_async)
        torch.npu.synchronize()
        assert write_count(x) > before and (torch_npu.get_npu_format(x) == 29) == bool(rank.index)
        same(x + 0, whole.double().sum(0))
    dist.all_reduce(x, async_op=True)
    dist.all_reduce(x)  # it must see what the first wrote
    same(x, whole.double().sum(0).half() * rank.size**2)


def check_a_packed_weight_follows_a_broadcast(rank):
    weights, x = inputs(rank, 128, 128), inputs(rank, 32, 128)[0]
    layer = torch.nn.Linear(128, 128, bias=False).npu().requires_grad_(False)
    layer.weight.copy_(weights[rank.index])
    compiled = torch.compile(layer)
    compiled(x.npu())
    dist.broadcast(layer.weight.data, 1)
    torch.testing.assert_close(compiled(x.npu()).cpu(), x @ weights[1].T, atol=1e-4, rtol=1e-4)


def check_compiled_graphs(rank):
    def body(x):
        y = x * 2
        dist.all_reduce(y)
        return (
            functional.reduce_scatter_tensor(
                functional.all_gather_tensor(y + 1, 0, dist.group.WORLD), "avg", 0, dist.group.WORLD
            )
            * 3
        )

    compiled, whole = torch.compile(body, fullgraph=True), inputs(rank, 8)
    for shift in (0, 1):
        same(compiled((whole[rank.index] + shift).npu()), ((whole + shift).sum(0) * 2 + 1) * 3)


def check_capture_and_streams(rank):
    whole, x, graph = inputs(rank, 8), empty(8), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x * 2
        dist.all_reduce(y)
        z = y + 1
        del y
    for shift in (0, 1):
        x.copy_(whole[rank.index] + shift)
        graph.replay()
        same(z, (whole + shift).sum(0) * 2 + 1)

    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        work = dist.all_reduce(x, async_op=True)
    with pytest.raises(RuntimeError, match="hccl-unwaited"):
        x + 1
    work.wait()
    same(x + 0, (whole + 1).sum(0))
