"""The operators that join a collective to other work, against float64 formulas."""

import pytest
import torch
import torch.distributed as dist
import torch_npu
from on_collectives import inputs

import foothill.fused  # noqa: F401 (once, before the ranks fork)


def group_name(rank):
    return dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank.index)


def close(got, expected, tolerance=4e-3):
    assert got.is_npu and got.shape == expected.shape
    assert (got.cpu().double() - expected).abs().max() <= tolerance * expected.abs().max()


def check_products(rank):
    me, size, name = rank.index, rank.size, group_name(rank)
    x, w, extra = (inputs(rank, *shape, dtype=torch.float16) for shape in ((8, 256), (256, 16), (8, 16)))
    products, mine = x.double() @ w.double(), (x[me].npu(), w[me].npu())
    got = torch_npu.npu_mm_all_reduce_base(*mine, name, bias=extra[me, 0].npu(), x3=extra[me].npu())
    close(got, (products + extra[:, :1] + extra).sum(0))
    close(torch_npu.npu_mm_reduce_scatter_base(*mine, name, size), products.sum(0).chunk(size)[me])
    got, rows = torch_npu.npu_all_gather_base_mm(*mine, name, size)
    close(got, x.flatten(0, 1).double() @ w[me].double())
    assert torch.equal(rows.cpu(), x.flatten(0, 1))
    compiled = torch.compile(lambda a, b: torch.ops.npu.npu_mm_all_reduce_base(a * 2, b, name) + 1, fullgraph=True)
    close(compiled(*mine), products.sum(0) * 2 + 1)
    with pytest.raises(RuntimeError, match="no group has the name"):
        torch_npu.npu_mm_all_reduce_base(*mine, "unknown")


def check_quantised_products(rank):
    me, size, name = rank.index, rank.size, group_name(rank)
    x, w = inputs(rank, 8, 256, dtype=torch.int8), inputs(rank, 256, 16, dtype=torch.int8)
    rows, columns = inputs(rank, 8, 1), inputs(rank, 1, 16)
    products, mine = x.double() @ w.double() * rows * columns, (x[me].npu(), w[me].npu())
    scales = {"x1_scale": rows[me].npu(), "x2_scale": columns[me].npu(), "output_dtype": torch.float16}
    close(torch_npu.npu_mm_reduce_scatter_base(*mine, name, size, **scales), products.sum(0).chunk(size)[me])
    got, _ = torch_npu.npu_all_gather_base_mm(*mine, name, size, **scales)
    close(got, (x.double() * rows).flatten(0, 1) @ w[me].double() * columns[me])
    scales = {"pertoken_scale": rows[me, :, 0].npu(), "dequant_scale": columns[me, 0].npu()}
    close(torch_npu.npu_mm_all_reduce_base(*mine, name, **scales), products.sum(0))
    got = torch_npu.npu_mm_all_reduce_base(
        x[me].half().npu(), mine[1], name, antiquant_scale=columns[me, 0].half().npu()
    )
    close(got, (x.double() @ w.double() * columns.half()).sum(0))


def check_expert_parallelism(rank):
    """Expert e multiplies by e + 1."""
    me, size, local = rank.index, rank.size, 3
    group = group_name(rank), size, me, size * local
    x, weights = inputs(rank, 5, 32, dtype=torch.float16), inputs(rank, 5, 2)
    ids, active = inputs(rank, 5, size * local).topk(2).indices.int(), torch.arange(5) < 4
    routed = [x[(ids == me * local + expert).any(2) & active] for expert in range(local)]
    expected = x[me].double() * ((ids[me] + 1) * weights[me]).sum(1, keepdim=True) * active[:, None]
    for version, quant_mode in (("", 0), ("_v2", 0), ("_v2", 2)):
        dispatch, combine = (
            getattr(torch_npu, f"npu_moe_distribute_{step}{version}") for step in ("dispatch", "combine")
        )
        mask = {"x_active_mask": active.npu()}
        rows, scales, places, counts, ends, _, _ = dispatch(
            x[me].npu(), ids[me].npu(), *group, quant_mode=quant_mode, **mask
        )
        assert rows.shape == (5 * size * 2, 32) and counts.tolist() == list(map(len, routed))
        rows = (rows * scales[:, None]).half() if quant_mode else rows
        total = int(counts.sum())
        close(rows[:total], torch.cat(routed).double(), 0.01 * bool(quant_mode))
        rows[:total] *= (torch.arange(local) + me * local + 1).repeat_interleave(counts.cpu())[:, None].npu()
        close(combine(rows, ids[me].npu(), places, ends, weights[me].npu(), *group, **mask), expected, 0.01)
