"""Attention over sequences of different lengths, packed one after another."""

import itertools
from collections.abc import Sequence

import torch
from mindiesd._checks import check_tensor
from mindiesd.utils.exception import ParametersInvalid
from torch import Tensor

Offsets = Tensor | Sequence[int] | Sequence[Tensor]


def attention_forward_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool | None = None,
    return_attn_probs: bool | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    """Attention over [T, N, D] tensors. The offsets start at 0, and `causal` aligns each sequence at its end.

    The other arguments mirror flash-attn's signature, and MindIE-SD refuses them.
    """
    refused = {
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "window_size": window_size,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "deterministic": deterministic,
        "return_attn_probs": return_attn_probs,
        "block_table": block_table,
    }
    if given := [f"{name}={value}" for name, value in refused.items() if value is not None]:
        raise ParametersInvalid(f"attention_forward_varlen does not support {', '.join(given)}.")
    if dropout_p != 0:
        raise ParametersInvalid(f"dropout_p should be set to 0.0 during evaluation, but got {dropout_p}.")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, 3)
    query_ends, key_ends = _ends("cu_seqlens_q", cu_seqlens_q, len(q)), _ends("cu_seqlens_k", cu_seqlens_k, len(k))
    if len(query_ends) != len(key_ends):
        raise ParametersInvalid(f"cu_seqlens_q has {len(query_ends)} sequences, but cu_seqlens_k has {len(key_ends)}.")

    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    return torch.ops.mindiesd.packed_attention.default(q, k, v, query_ends, key_ends, scale, bool(causal))


def _ends(name: str, offsets: Offsets, tokens: int) -> list[int]:
    values = offsets.tolist() if isinstance(offsets, Tensor) else [int(offset) for offset in offsets]
    if len(values) < 2 or values[0] != 0 or values[-1] > tokens or any(a > b for a, b in itertools.pairwise(values)):
        raise ParametersInvalid(f"{name} must rise from 0 to the number of tokens, {tokens}, but got {values}.")
    return values[1:]
