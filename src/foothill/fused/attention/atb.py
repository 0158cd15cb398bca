"""The attention operators of the card's ATB library, which vllm-ascend calls.

They take [tokens, heads, D] queries, caches of [blocks, block size, heads, D], and lengths in host tensors. Their masks
are added to the scores. They write into `out`.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from foothill.fused.attention.core import Attention, attend
from foothill.fused.attention.layouts import check_heads, read_pages, to_bnsd
from foothill.fused.attention.masks import Mask
from foothill.fused.checks import HALVES, INDICES, check_tensor, require, unbuilt
from foothill.fused.define import fused_op, host_values
from foothill.fused.schema import HostTensor, Written

# Gives a sequence's keys and values, from its number and its query rows.
Keys = Callable[[int, slice], tuple[Tensor, Tensor]]
# Gives a sequence's bias, from its number and its query rows. It may be larger than needed.
Bias = Callable[[int, slice], Tensor]


def _lengths(name: str, lengths: Tensor) -> list[int]:
    check_tensor(name, lengths, INDICES, [1])
    values = host_values(lengths)
    require(all(value >= 0 for value in values), f"{name} must not be negative, but is {values}")
    return values


def _heads(name: str, tokens: Tensor, heads: int) -> Tensor:
    require(heads > 0, f"the number of heads of {name} must be positive, but is {heads}")
    result = to_bnsd(name, tokens[None], "BSH", heads) if tokens.ndim == 2 else to_bnsd(name, tokens, "TND", heads)
    require(result.shape[1] == heads, f"{name} has {result.shape[1]} heads, but {heads} were declared")
    return result


def _run(
    query: Tensor, heads: int, lengths: list[int], keys: Keys, scale: float, out: Tensor, bias: Bias | None = None,
    causal: bool = False,
) -> None:  # fmt: skip
    check_tensor("query", query, HALVES)
    check_tensor("out", out, [query.dtype])
    queries, outs = _heads("query", query, heads), _heads("out", out, heads)
    require(
        sum(lengths) <= min(len(query), len(out)), f"the lengths add up to {sum(lengths)}, more than query or out has"
    )
    start = 0
    for place, length in enumerate(lengths):
        rows = slice(start, start := start + length)
        key, value = keys(place, rows)
        check_tensor("key", key, [query.dtype])
        check_tensor("value", value, [query.dtype])
        check_heads(queries, key, value, 576)
        check_tensor("out, as [1, N, T, D],", outs, shape=[1, heads, None, value.shape[3]])
        added = None
        if bias is not None:
            added = bias(place, rows)[..., :length, : key.shape[2]].float()
            check_tensor("this sequence's part of mask", added, shape=[*added.shape[:-2], length, key.shape[2]])
        mask = Mask(after=key.shape[2] - length) if causal else Mask()
        outs[:, :, rows] = attend(Attention(queries[:, :, rows], key, value, scale, mask, added), "TND").out


def _paged(key_cache: Tensor, value_cache: Tensor, heads: int, block_table: Tensor, context_lens: Tensor) -> Keys:
    check_tensor("key_cache", key_cache, shape=[None, None, heads, None])
    check_tensor("value_cache", value_cache, shape=[*key_cache.shape[:3], None])
    check_tensor("block_table", block_table, INDICES, [2])
    lengths = _lengths("context_lens", context_lens)

    def keys(place: int, rows: slice) -> tuple[Tensor, Tensor]:
        require(place < min(len(lengths), len(block_table)), "context_lens and block_table must cover every sequence")
        key, value = (
            read_pages(c.transpose(1, 2), block_table[place], lengths[place]) for c in (key_cache, value_cache)
        )
        return key, value

    return keys


def _packed(key: Tensor, value: Tensor, heads: int) -> Keys:
    keys, values = _heads("key", key, heads), _heads("value", value, heads)
    return lambda place, rows: (keys[:, :, rows], values[:, :, rows])


def _one_token_each(context_lens: Tensor) -> list[int]:
    return [1] * len(_lengths("context_lens", context_lens))


@fused_op(namespace="atb", depends="values")
def _npu_paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, num_kv_heads: int, num_heads: int, scale_value: float,
    block_table: Tensor, context_lens: HostTensor, out: Written, *, workspace: Tensor | None = None,
) -> None:  # fmt: skip
    """Decode attention over a paged cache."""
    keys = _paged(key_cache, value_cache, num_kv_heads, block_table, context_lens)
    _run(query, num_heads, _one_token_each(context_lens), keys, scale_value, out)


@fused_op(namespace="atb", depends="values")
def _npu_paged_attention_get_workspace(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, num_kv_heads: int, num_heads: int, scale_value: float,
    block_table: Tensor, context_lens: HostTensor, out: Written,
) -> Tensor:  # fmt: skip
    """The scratch memory that `_npu_paged_attention` takes under graph capture. Ours needs none."""
    return query.new_empty(0, dtype=torch.uint8)


@fused_op(namespace="atb", depends="values")
def _npu_paged_attention_mla(
    query: Tensor, key_cache: Tensor, num_kv_heads: int, num_heads: int, scale_value: float, block_table: Tensor,
    context_lens: HostTensor, mla_vheadsize: int, out: Written,
) -> None:  # fmt: skip
    """Decode attention whose values are the start of each key."""
    values = key_cache[..., :mla_vheadsize]
    _npu_paged_attention(query, key_cache, values, num_kv_heads, num_heads, scale_value, block_table, context_lens, out)


@fused_op(namespace="atb", depends="values")
def _npu_paged_attention_splitfuse(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, context_lens: HostTensor, mask: Tensor,
    seq_len: HostTensor, num_kv_heads: int, num_heads: int, scale_value: float, out: Written,
) -> None:  # fmt: skip
    """Chunked prefill over a paged cache. `mask` has a row for each query token."""
    check_tensor("mask", mask, HALVES, [2])
    keys = _paged(key_cache, value_cache, num_kv_heads, block_table, context_lens)
    _run(query, num_heads, _lengths("seq_len", seq_len), keys, scale_value, out, lambda place, rows: mask[rows])


@fused_op(namespace="atb", depends="values")
def _npu_paged_attention_splitfuse_v2(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, context_lens: HostTensor, mask: Tensor,
    seq_len: HostTensor, num_kv_heads: int, num_heads: int, scale_value: float, *, mask_type: int | None = 5,
    out: Written,
) -> None:  # fmt: skip
    """Causal chunked prefill over a paged cache. `mask` is one fixed triangle."""
    unbuilt(mask_type=mask_type not in (None, 5))
    _npu_flash_attention_qlens(
        query,
        key_cache,
        value_cache,
        block_table,
        mask,
        seq_len,
        context_lens,
        num_kv_heads,
        num_heads,
        scale_value,
        out,
    )


@fused_op(namespace="atb", depends="values")
def _npu_flash_attention_qlens(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, mask: Tensor, seq_len: HostTensor,
    context_lens: HostTensor, num_kv_heads: int, num_heads: int, scale_value: float, out: Written,
) -> None:  # fmt: skip
    """Causal prefill after a cached prefix. `mask` is one fixed triangle."""
    keys = _paged(key_cache, value_cache, num_kv_heads, block_table, context_lens)
    _run(query, num_heads, _lengths("seq_len", seq_len), keys, scale_value, out, causal=True)


@fused_op(namespace="atb", depends="values")
def _npu_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, seq_len: HostTensor, scale_value: float, num_heads: int,
    num_kv_heads: int, out: Written,
) -> None:  # fmt: skip
    """Self-attention over packed sequences. `mask` is [S, S], or has one such for each sequence (and head)."""
    check_tensor("mask", mask, HALVES, (2, 3, 4))

    def bias(place: int, rows: slice) -> Tensor:
        own = mask if mask.ndim == 2 else mask[place if len(mask) > 1 else 0]
        own = own[..., : rows.stop - rows.start, : rows.stop - rows.start].float()
        # A bfloat16 mask holds 1 where a float16 one holds a large negative number.
        own = torch.where(own > 0, -torch.inf, own) if mask.dtype == torch.bfloat16 else own
        return own if own.ndim == 2 else own[None]

    _run(query, num_heads, _lengths("seq_len", seq_len), _packed(key, value, num_kv_heads), scale_value, out, bias)


@fused_op(namespace="atb", depends="values")
def _npu_flash_attention_v3(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, seq_len: HostTensor, scale_value: float, num_heads: int,
    num_kv_heads: int, *, mask_type: int | None = 3, out: Written,
) -> None:  # fmt: skip
    """Causal self-attention over packed sequences. `mask` is one fixed triangle."""
    unbuilt(mask_type=mask_type not in (None, 3))
    keys = _packed(key, value, num_kv_heads)
    _run(query, num_heads, _lengths("seq_len", seq_len), keys, scale_value, out, causal=True)


@fused_op(namespace="atb", depends="values")
def _npu_flash_attention_unpad(
    query: Tensor, key: Tensor, value: Tensor, seq_len: HostTensor, scale_value: float, num_heads: int,
    num_kv_heads: int, out: Written,
) -> None:  # fmt: skip
    """Unmasked self-attention over packed sequences."""
    _run(query, num_heads, _lengths("seq_len", seq_len), _packed(key, value, num_kv_heads), scale_value, out)


@fused_op(namespace="atb", depends="values")
def _npu_flash_attention_unpad_v2(
    query: Tensor, key: Tensor, value: Tensor, seq_len: HostTensor, scale_value: float, num_heads: int,
    num_kv_heads: int, *, kernel_type: int | None = 0, out: Written,
) -> None:  # fmt: skip
    """`_npu_flash_attention_unpad`. `kernel_type` chooses the card's precision."""
    _npu_flash_attention_unpad(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out)
