"""The collective operators in a group of one rank, for opcheck's sake. tests/device/hccl runs them on several."""

import pytest
import torch
import torch.distributed as dist
import torch_npu

from foothill.fused import OPERATORS


@pytest.fixture(scope="module")
def group():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(0)
    dist.destroy_process_group()


def test_products(check, group):
    def formula(x, weight, *_, bias):
        return x @ weight + bias, x

    x, weight, bias = (torch.randn(shape).half() for shape in ((4, 256), (256, 8), (8,)))
    check(torch_npu.npu_mm_all_reduce_base, formula, x, weight, group, bias=bias)
    check(torch_npu.npu_mm_reduce_scatter_base, formula, x, weight, group, 1, bias=bias)
    check(torch_npu.npu_all_gather_base_mm, formula, x, weight, group, 1, bias=bias)


@pytest.mark.parametrize("version", ["", "_v2"])
def test_dispatch_and_combine(check, group, version):
    dispatch, combine = (getattr(torch_npu, f"npu_moe_distribute_{step}{version}") for step in ("dispatch", "combine"))
    x, experts, weights = torch.randn(3, 16).half(), torch.tensor([[2, 0], [1, 2], [0, 3]]).int(), torch.rand(3, 2)
    by_expert = lambda x, *_: (x[[0, 2, 1, 0, 1, 2]], None, None, torch.tensor([2, 1, 2, 1]))  # noqa: E731
    rows, _, places, _, ends, *_ = (result.cpu() for result in check(dispatch, by_expert, x, experts, group, 1, 0, 4))
    rows *= torch.tensor([1, 1, 2, 3, 3, 4])[:, None]  # each expert multiplies by its number, plus 1
    expected = x.double() * (weights * (experts + 1)).sum(1, keepdim=True)
    check(combine, lambda *_: expected, rows, experts, places, ends, weights, group, 1, 0, 4)


def test_opcheck_reached_every_operator(request, opchecked):
    """This file's name makes it the folder's last."""
    if not request.config.getoption("--opcheck"):
        pytest.skip("needs --opcheck")
    assert {name for name in OPERATORS if name.startswith(("npu::", "atb::"))} - opchecked == set()
