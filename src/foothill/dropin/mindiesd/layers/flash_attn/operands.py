"""What the attention layers share: checks of their tensors, and the mask in one form."""

import torch
from mindiesd._checks import check_tensor
from mindiesd.utils.exception import ParametersInvalid
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)


def check_operands(query: Tensor, key: Tensor, value: Tensor, head_first: bool) -> tuple[int, int, int]:
    """Check BSND tensors, or BNSD if `head_first`. Returns the numbers of query heads, queries and keys."""
    check_tensor("query", query, 4)
    check_tensor("key", key, 4)
    check_tensor("value", value, 4)
    heads, tokens = (1, 2) if head_first else (2, 1)
    if (
        key.shape[:3] != value.shape[:3]
        or key.shape[0] != query.shape[0]
        or key.shape[3] != query.shape[3]
        or key.shape[heads] == 0
        or query.shape[heads] % key.shape[heads] != 0
    ):
        raise ParametersInvalid(
            f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)} do not fit together "
            f"in the layout {'BNSD' if head_first else 'BSND'}."
        )
    if key.dtype != query.dtype or value.dtype != query.dtype:
        raise ParametersInvalid(
            f"query, key and value must have one dtype, but got {query.dtype}, {key.dtype} and {value.dtype}."
        )
    return query.shape[heads], query.shape[tokens], key.shape[tokens]


def visibility(attn_mask: Tensor | None, batch: int, heads: int, queries: int, keys: int) -> Tensor | None:
    """The mask as a boolean [B or 1, N or 1, Sq, Skv] tensor that is true where a query attends."""
    if attn_mask is None:
        return None
    check_tensor("attn_mask", attn_mask, 2, 3, 4)
    mask = attn_mask[None] if attn_mask.ndim == 2 else attn_mask
    mask = mask[:, None] if mask.ndim == 3 else mask
    if mask.shape[2:] != (queries, keys) or mask.shape[0] not in (1, batch) or mask.shape[1] not in (1, heads):
        raise ParametersInvalid(
            f"attn_mask must be [{queries}, {keys}] or [{batch} or 1, {heads} or 1, {queries}, {keys}], "
            f"but got {list(attn_mask.shape)}."
        )
    return mask.bool()
