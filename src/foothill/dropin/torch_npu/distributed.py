"""What torch_npu adds to torch.distributed."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

__all__ = ["all_gather_into_tensor_uneven", "is_hccl_available", "reduce_scatter_tensor_uneven"]


def is_available() -> bool:
    return dist.is_available()


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def all_gather_into_tensor_uneven(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """Joins the ranks' inputs along dimension 0. Rank r gives `output_split_sizes[r]` rows."""
    return dist.all_gather(_split(output, output_split_sizes, group), input, group, async_op)


def reduce_scatter_tensor_uneven(
    output: Tensor,
    input: Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """Reduces the ranks' inputs. Rank r gets `input_split_sizes[r]` rows of the result."""
    return dist.reduce_scatter(output, _split(input, input_split_sizes, group), op, group, async_op)


def _split(whole: Tensor, rows: Sequence[int] | None, group: Any) -> list[Tensor]:
    ranks = max(dist.get_world_size(group), 1)  # it is -1 outside the group, where the call only warns
    return list(whole.detach().split(list(rows or [len(whole) // ranks] * ranks)))
