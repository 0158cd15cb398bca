"""The signatures of the inference attention operators. `inner_precise` chooses how the card computes, not what."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foothill.fused.attention.inference_call import Call
from foothill.fused.attention.kv import Dequant
from foothill.fused.attention.masks import UNLIMITED
from foothill.fused.checks import check_choice, check_tensor, require, unbuilt
from foothill.fused.define import fused_op
from foothill.fused.dtypes import dtype_of
from foothill.fused.schema import DtypeCode, extend_signature


def _dequant(scale: Tensor | None, offset: Tensor | None, mode: int) -> Dequant | None:
    require(scale is not None or offset is None, "a dequantisation offset needs its scale")
    return None if scale is None else Dequant(scale, offset, mode)


def _joint_dequant(scale: Tensor | None, offset: Tensor | None, mode: int, half: int) -> Dequant | None:
    """`antiquant_scale` and its offset hold the key's factors, then the value's."""
    if scale is None:
        return _dequant(scale, offset, mode)
    check_choice("antiquant_mode", mode, (0, 1))
    require(scale.shape[:1] == (2,), f"antiquant_scale must have shape [2, ...], but has {list(scale.shape)}")
    check_tensor("antiquant_offset", offset, shape=scale.shape)
    return Dequant(scale[half], None if offset is None else offset[half], mode)


@fused_op(depends="lengths")
def npu_fused_infer_attention_score(
    query: Tensor, key: Tensor, value: Tensor, *, pse_shift: Tensor | None = None, atten_mask: Tensor | None = None,
    actual_seq_lengths: list[int] | None = None, actual_seq_lengths_kv: list[int] | None = None,
    dequant_scale1: Tensor | None = None, quant_scale1: Tensor | None = None, dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None, quant_offset2: Tensor | None = None, antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None, key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None, value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None, block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None, kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None, value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: list[int] | None = None, query_rope: Tensor | None = None, key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None, num_heads: int = 1, scale: float = 1.0, pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED, input_layout: str = "BSH", num_key_value_heads: int = 0, sparse_mode: int = 0,
    inner_precise: int = 0, block_size: int = 0, antiquant_mode: int = 0, key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0, softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Prefill or decode attention over dense, packed or paged keys, and its log-sum-exp."""
    unbuilt(dequant_scale1=dequant_scale1, quant_scale1=quant_scale1, dequant_scale2=dequant_scale2)
    unbuilt(query_padding_size=query_padding_size, kv_padding_size=kv_padding_size)
    unbuilt(key_rope_antiquant_scale=key_rope_antiquant_scale)
    joint = antiquant_scale, antiquant_offset, antiquant_mode
    key_dequant = _dequant(key_antiquant_scale, key_antiquant_offset, key_antiquant_mode)
    value_dequant = _dequant(value_antiquant_scale, value_antiquant_offset, value_antiquant_mode)
    return Call(
        query=query, key=key, value=value, input_layout=input_layout, heads=num_heads, key_heads=num_key_value_heads,
        scale=scale, atten_mask=atten_mask, pse_shift=pse_shift, query_lengths=actual_seq_lengths,
        key_lengths=actual_seq_lengths_kv, sparse_mode=sparse_mode, before=pre_tokens, after=next_tokens,
        block_table=block_table, block_size=block_size, query_rope=query_rope, key_rope=key_rope,
        key_dequant=key_dequant or _joint_dequant(*joint, 0), value_dequant=value_dequant or _joint_dequant(*joint, 1),
        key_prefix=key_shared_prefix, value_prefix=value_shared_prefix, prefix_length=actual_shared_prefix_len,
        out_scale=quant_scale2, out_offset=quant_offset2,
    ).run(softmax_lse_flag)  # fmt: skip


@fused_op(depends="lengths")
def npu_fused_infer_attention_score_v2(
    query: Tensor, key: Tensor, value: Tensor, *, query_rope: Tensor | None = None, key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None, atten_mask: Tensor | None = None, actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None, block_table: Tensor | None = None,
    dequant_scale_query: Tensor | None = None, dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None, dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None, dequant_scale_key_rope: Tensor | None = None,
    quant_scale_out: Tensor | None = None, quant_offset_out: Tensor | None = None, quant_scale_p: Tensor | None = None,
    learnable_sink: Tensor | None = None, num_query_heads: int = 1, num_key_value_heads: int = 0,
    softmax_scale: float = 1.0, pre_tokens: int = UNLIMITED, next_tokens: int = UNLIMITED, input_layout: str = "BSH",
    sparse_mode: int = 0, block_size: int = 0, query_quant_mode: int = 0, key_quant_mode: int = 0,
    value_quant_mode: int = 0, inner_precise: int = 0, return_softmax_lse: bool = False,
    query_dtype: DtypeCode | None = None, key_dtype: DtypeCode | None = None, value_dtype: DtypeCode | None = None,
    query_rope_dtype: DtypeCode | None = None, key_rope_dtype: DtypeCode | None = None,
    key_shared_prefix_dtype: DtypeCode | None = None, value_shared_prefix_dtype: DtypeCode | None = None,
    dequant_scale_query_dtype: DtypeCode | None = None, dequant_scale_key_dtype: DtypeCode | None = None,
    dequant_scale_value_dtype: DtypeCode | None = None, dequant_scale_key_rope_dtype: DtypeCode | None = None,
    out_dtype: DtypeCode | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`npu_fused_infer_attention_score` under other argument names, with attention sinks."""
    unbuilt(dequant_scale_query=dequant_scale_query, dequant_scale_key_rope=dequant_scale_key_rope)
    unbuilt(quant_scale_p=quant_scale_p, query_quant_mode=query_quant_mode)
    unbuilt(key_shared_prefix_dtype=key_shared_prefix_dtype, value_shared_prefix_dtype=value_shared_prefix_dtype)
    out, lse = Call(
        query=query, key=key, value=value, input_layout=input_layout, heads=num_query_heads,
        key_heads=num_key_value_heads, scale=softmax_scale, atten_mask=atten_mask, pse_shift=pse_shift,
        query_lengths=actual_seq_qlen, key_lengths=actual_seq_kvlen, sparse_mode=sparse_mode, before=pre_tokens,
        after=next_tokens, block_table=block_table, block_size=block_size, query_rope=query_rope, key_rope=key_rope,
        key_dequant=_dequant(dequant_scale_key, dequant_offset_key, key_quant_mode),
        value_dequant=_dequant(dequant_scale_value, dequant_offset_value, value_quant_mode),
        sink=learnable_sink, out_scale=quant_scale_out, out_offset=quant_offset_out,
    ).run(return_softmax_lse)  # fmt: skip
    # These codes reinterpret a tensor's bytes as a format that torch lacks.
    for name, code, tensor in (
        ("query_dtype", query_dtype, query), ("key_dtype", key_dtype, key), ("value_dtype", value_dtype, value),
        ("query_rope_dtype", query_rope_dtype, query_rope), ("key_rope_dtype", key_rope_dtype, key_rope),
        ("dequant_scale_query_dtype", dequant_scale_query_dtype, dequant_scale_query),
        ("dequant_scale_key_dtype", dequant_scale_key_dtype, dequant_scale_key),
        ("dequant_scale_value_dtype", dequant_scale_value_dtype, dequant_scale_value),
        ("dequant_scale_key_rope_dtype", dequant_scale_key_rope_dtype, dequant_scale_key_rope),
        ("out_dtype", out_dtype, out),
    ):  # fmt: skip
        unbuilt(**{name: tensor is not None and dtype_of(name, code, tensor.dtype) != tensor.dtype})
    return out, lse


@fused_op(depends="lengths")
def npu_prompt_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, *, padding_mask: Tensor | None = None, atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None, actual_seq_lengths: list[int] | None = None, deq_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None, deq_scale2: Tensor | None = None, quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None, num_heads: int = 1, scale_value: float = 1.0, pre_tokens: int = UNLIMITED,
    next_tokens: int = 0, input_layout: str = "BSH", num_key_value_heads: int = 0,
    actual_seq_lengths_kv: list[int] | None = None, sparse_mode: int = 0,
) -> Tensor:  # fmt: skip
    """Prefill attention."""
    unbuilt(padding_mask=padding_mask, deq_scale1=deq_scale1, quant_scale1=quant_scale1, deq_scale2=deq_scale2)
    check_choice("input_layout", input_layout, ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND"))
    return Call(
        query=query, key=key, value=value, input_layout=input_layout, heads=num_heads, key_heads=num_key_value_heads,
        scale=scale_value, atten_mask=atten_mask, pse_shift=pse_shift, query_lengths=actual_seq_lengths,
        key_lengths=actual_seq_lengths_kv, sparse_mode=sparse_mode, before=pre_tokens, after=next_tokens,
        out_scale=quant_scale2, out_offset=quant_offset2, prefill_only=True,
    ).run(with_lse=False)[0]  # fmt: skip


@fused_op(depends="lengths")
def npu_incre_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, *, padding_mask: Tensor | None = None, atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None, actual_seq_lengths: list[int] | None = None, antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None, block_table: Tensor | None = None, dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None, dequant_scale2: Tensor | None = None, quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None, kv_padding_size: Tensor | None = None, num_heads: int = 1,
    scale_value: float = 1.0, input_layout: str = "BSH", num_key_value_heads: int = 0, block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:  # fmt: skip
    """Decode attention. `actual_seq_lengths` are those of the keys."""
    unbuilt(padding_mask=padding_mask)
    check_choice("input_layout", input_layout, ("BSH", "BSND", "BNSD"))
    check_tensor("query", query, shape=[1 if axis == "S" else None for axis in input_layout])
    return npu_fused_infer_attention_score(
        query, key, value, pse_shift=pse_shift, atten_mask=atten_mask, actual_seq_lengths_kv=actual_seq_lengths,
        dequant_scale1=dequant_scale1, quant_scale1=quant_scale1, dequant_scale2=dequant_scale2,
        quant_scale2=quant_scale2, quant_offset2=quant_offset2, antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset, block_table=block_table, kv_padding_size=kv_padding_size,
        num_heads=num_heads, scale=scale_value, input_layout=input_layout, num_key_value_heads=num_key_value_heads,
        block_size=block_size,
    )[0]  # fmt: skip


def _define_capture_forms(function: Callable[..., tuple[Tensor, Tensor]]) -> None:
    """Under graph capture, callers ask for a workspace and pass it to the `.out` form. Ours needs none."""

    def workspace(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The scratch memory that the `.out` form takes."""
        return query.new_empty(0, dtype=torch.uint8)

    def into(*args: Any, workspace: Tensor | None = None, out: list[Tensor], **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The same, written into `out`."""
        require(len(out) == 2, f"out must be the output and the log-sum-exp, but has {len(out)} tensors")
        attention, lse = function(*args, **kwargs)
        check_tensor("out[0]", out[0], [attention.dtype])
        require(out[0].numel() == attention.numel(), f"out[0] must have shape {list(attention.shape)}")
        out[0].copy_(attention.reshape(out[0].shape))
        if lse.numel():
            require(out[1].numel() == lse.numel(), f"out[1] must have shape {list(lse.shape)}")
            out[1].copy_(lse.reshape(out[1].shape))
        return out[0], out[1]

    name = function.__name__
    extra = {"workspace": ("Tensor | None", None), "out": ("list[Written]", inspect.Parameter.empty)}
    fused_op(f"_{name}_get_max_workspace", depends="lengths")(extend_signature(workspace, function, {}, "Tensor"))
    fused_op(f"{name}.out", depends="lengths")(extend_signature(into, function, extra, "tuple[Given, Given]"))


_define_capture_forms(npu_fused_infer_attention_score)
_define_capture_forms(npu_fused_infer_attention_score_v2)
