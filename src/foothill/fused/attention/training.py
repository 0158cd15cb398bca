"""`npu_fusion_attention`, the attention that has a gradient, in its three signatures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foothill.card import faults, rules
from foothill.fused.attention import dropout, masks
from foothill.fused.attention.core import Attention, attend
from foothill.fused.attention.layouts import check_heads, from_bnsd, join, spans, to_bnsd
from foothill.fused.checks import FLOATS, check_choice, check_tensor, fits, limit_on_910, require, unbuilt
from foothill.fused.define import fused_op, has_values
from foothill.fused.dtypes import unpack_bits
from foothill.fused.schema import HostTensor, SymInt
from foothill.runtime.internals import below_autograd

_LANES = 8  # the card repeats each softmax statistic to fill 32 bytes
_LEARNED = "query", "key", "value", "pse", "sink"


@dataclass
class Call:
    """The arguments that the forward and backward operators share."""

    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    layout: str
    pse: Tensor | None
    atten_mask: Tensor | None
    scale: float
    keep_prob: float
    before: int
    after: int
    prefix: list[int] | None
    query_ends: list[int] | None
    key_ends: list[int] | None
    sparse_mode: int
    softmax_layout: str
    sink: Tensor | None
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    pse_type: int = 1  # 1 adds pse before scaling, and 0 after

    def sequences(self) -> list[Attention]:
        """One problem for each packed sequence, or one for the whole batch."""
        query, key, value = self._heads()
        check_tensor("sink", self.sink, [torch.float32], shape=[self.head_num])
        self._check_mask(query, key)
        whole = Attention(query, key, value, self.scale, sink=self.sink)
        if self.layout != "TND":
            return [whole._replace(mask=self._batch_mask(query, key), bias=self._bias(query, key))]

        unbuilt(**{"pse, in layout TND,": self.pse})
        rows = spans("actual_seq_qlen", self.query_ends, query.shape[2])
        columns = spans("actual_seq_kvlen", self.key_ends, key.shape[2])
        require(len(rows) == len(columns), "actual_seq_qlen and actual_seq_kvlen must have the same length")
        prefixes = self._prefixes(len(rows))
        used = [place for place, span in enumerate(rows) if span.stop > span.start] or [0]
        problems = []
        for place, (row, column) in enumerate(zip(rows, columns, strict=True)):
            # Modes 7 and 8 are causal, but for the one sequence that was cut between two cards.
            mode = {7: 4 if place == used[-1] else 3, 8: 4 if place == used[0] else 2}.get(self.sparse_mode)
            part = whole._replace(query=query[:, :, row], key=key[:, :, column], value=value[:, :, column])
            shift = part.key.shape[2] - part.query.shape[2]
            mask = masks.sparse_mask(
                mode or self.sparse_mode, self.atten_mask, self.before, self.after, shift, prefixes[place]
            )
            if mask.hidden is not None:
                require(
                    mask.hidden.shape[0] >= part.query.shape[2] and mask.hidden.shape[1] >= part.key.shape[2],
                    f"atten_mask must cover the longest sequence, but has shape {list(mask.hidden.shape)}",
                )
            problems.append(part._replace(mask=mask))
        return problems

    def with_dropout(self, problems: list[Attention], source: Tensor | tuple[int, int]) -> list[Attention]:
        """The mask comes from its packed bits, or from a seed and an offset."""
        if self.keep_prob == 1:
            return problems
        dropout.keep_off_tapes(self.query)
        counts = [_score_count(problem) for problem in problems]
        if not isinstance(source, Tensor):
            source = dropout.seeded_mask(self.query, sum(counts), self.keep_prob, *source)
        keep = unpack_bits("dropout_mask", source, sum(counts))
        return [
            problem._replace(dropout=part.view(*problem.query.shape[:3], problem.key.shape[2]).float() / self.keep_prob)
            for problem, part in zip(problems, keep.split(counts), strict=True)
        ]

    def _heads(self) -> tuple[Tensor, Tensor, Tensor]:
        check_choice("input_layout", self.layout, ("BSH", "SBH", "BSND", "BNSD", "TND"))
        check_choice("softmax_layout", self.softmax_layout, ("", "TND") if self.layout == "TND" else ("",))
        check_choice("sparse_mode", self.sparse_mode, (0, 1, 2, 3, 4, 6, 7, 8) if self.layout == "TND" else range(7))
        require(0 < self.keep_prob <= 1, f"keep_prob must be in the range (0, 1], but is {self.keep_prob}")
        require(self.head_num > 0, f"head_num must be positive, but is {self.head_num}")
        check_tensor("query", self.query, FLOATS)
        for name in ("key", "value", "query_rope", "key_rope"):
            check_tensor(name, getattr(self, name), [self.query.dtype])
        query = to_bnsd("query", self.query, self.layout, self.head_num)
        require(query.shape[1] == self.head_num, f"head_num is {self.head_num}, but query has {query.shape[1]} heads")
        key_heads = max(self.key.shape[-1] // max(query.shape[3], 1), 1) if self.key.ndim else 1
        key = to_bnsd("key", self.key, self.layout, key_heads)
        value = to_bnsd("value", self.value, self.layout, key_heads)
        check_heads(query, key, value, 768)
        limit_on_910(self.head_num <= 256, f"head_num must be at most 256, but is {self.head_num}")
        require(value.shape[3] <= key.shape[3], f"value's head size must not exceed key's, {key.shape[3]}")
        require((self.query_rope is None) == (self.key_rope is None), "query_rope and key_rope go together")
        if self.query_rope is not None and self.key_rope is not None:
            query = torch.cat([query, to_bnsd("query_rope", self.query_rope, self.layout, self.head_num)], -1)
            key = torch.cat([key, to_bnsd("key_rope", self.key_rope, self.layout, key_heads)], -1)
        return query, key, value

    def _check_mask(self, query: Tensor, key: Tensor) -> None:
        if self.atten_mask is None:
            if self.sparse_mode > 1 or (self.sparse_mode == 0 and self.after == 0):
                what = "there is no atten_mask, so every query sees every key, whatever sparse_mode or next_tockens say"
                faults.report(rules.MASK_MISSING, what)
            return
        check_tensor("atten_mask", self.atten_mask, (torch.bool, torch.uint8))
        batch, heads, *size = *query.shape[:3], key.shape[2]
        if self.sparse_mode not in (0, 1, 5):
            masks.check_compressed(self.atten_mask, self.sparse_mode)
        elif self.layout == "TND":
            check_tensor("atten_mask", self.atten_mask, ranks=[2])
        else:
            shapes = [[batch, heads, *size], [batch, 1, *size], [1, 1, *size], size]
            allowed = shapes[:3] if self.sparse_mode == 5 else shapes
            masks.check_shapes(self.atten_mask, allowed, "(no broadcasting)", broadcasts_to=shapes[0])

    def _prefixes(self, count: int) -> list[int]:
        if self.sparse_mode != 6 or self.atten_mask is None:
            return [0] * count
        require(len(self.prefix or ()) == count, f"prefix must have one entry for each of the {count} sequences")
        return list(self.prefix or ())

    def _batch_mask(self, query: Tensor, key: Tensor) -> masks.Mask:
        rows, columns = query.shape[2], key.shape[2]
        arguments = self.sparse_mode, self.atten_mask, self.before, self.after, columns - rows
        if self.sparse_mode != 6 or self.atten_mask is None:
            return masks.sparse_mask(*arguments)
        causal = masks.sparse_mask(*arguments).dense(rows, columns, query.device)
        prefixes = torch.tensor(self._prefixes(query.shape[0]), device=query.device).view(-1, 1, 1, 1)
        return masks.Mask(
            hidden=None if causal is None else causal & (torch.arange(columns, device=query.device) >= prefixes)
        )

    def _bias(self, query: Tensor, key: Tensor) -> Tensor | None:
        if self.pse is None:
            return None
        check_tensor("pse", self.pse, [query.dtype])
        batch, heads, rows, columns = *query.shape[:3], key.shape[2]
        unbuilt(
            **{"pse, compressed to its last 1024 rows,": rows > 1024 and fits(self.pse, [None, heads, 1024, columns])}
        )
        shapes = [batch, heads, rows, columns], [batch, heads, 1, columns], [1, heads, rows, columns]
        require(
            any(fits(self.pse, shape) for shape in shapes),
            f"pse must have shape {' or '.join(map(str, shapes))}, but has {list(self.pse.shape)}",
        )
        return self.pse.float() * (self.scale if self.pse_type == 1 else 1.0)

    def pack_statistic(self, parts: Sequence[Tensor]) -> Tensor:
        """[B, N, S] or [T, N]. Unless `softmax_layout` is TND, the latter holds each sequence as [N, S]."""
        if self.layout != "TND":
            return parts[0]
        rows = [part[0].T if self.softmax_layout else part.reshape(-1, self.head_num) for part in parts]
        return join(rows, 0, self.query.shape[0])

    def unpack_statistic(self, name: str, statistic: Tensor, problems: list[Attention]) -> list[Tensor]:
        shape = self.query.shape[:2] if self.layout == "TND" else problems[0].query.shape[:3]
        check_tensor(name, statistic, [torch.float32], shape=[*shape, _LANES])
        if self.layout != "TND":
            return [statistic[..., 0]]
        lengths = [problem.query.shape[2] for problem in problems]
        parts = statistic[: sum(lengths), :, 0].split(lengths)
        return [part.T[None] if self.softmax_layout else part.reshape(1, self.head_num, len(part)) for part in parts]


@fused_op(namespace="foothill")
def softmax_statistics(lse: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest score and its sum of exp(score - largest), as the card lays them out."""
    total = torch.where(largest == -torch.inf, 0.0, torch.exp(lse - largest))
    return largest[..., None].expand(*lse.shape, _LANES), total[..., None].expand(*lse.shape, _LANES)


def _score_count(problem: Attention) -> int:
    return problem.query.shape[0] * problem.query.shape[1] * problem.query.shape[2] * problem.key.shape[2]


def _forward(call: Call, dropout_mask: Tensor | None, seed: int, offset: int) -> Any:
    problems = call.sequences()
    count = sum(map(_score_count, problems))
    if call.keep_prob < 1 and dropout_mask is None and seed == 0:
        dropout_mask, seed, offset = dropout.draw(call.query, count, call.keep_prob)
    return *_tensors(call, problems, (seed, offset) if dropout_mask is None else dropout_mask), seed, offset, count


def _tensors(call: Call, problems: list[Attention], source: Tensor | tuple[int, int]) -> tuple[Tensor, ...]:
    outs, lses, maxima = zip(*(attend(part, call.layout) for part in call.with_dropout(problems, source)), strict=True)
    out = join(outs, 2, call.query.shape[call.layout.replace("T", "S").index("S")])
    largest, total = torch.ops.foothill.softmax_statistics.default(
        call.pack_statistic(lses), call.pack_statistic(maxima)
    )
    return from_bnsd(out, call.layout), largest, total, call.query.new_empty(0)


def host_ends(ends: Tensor | None, packed: Tensor) -> list[int] | None:
    """Cumulative lengths from a tensor. The fake kernel takes the tokens for one sequence."""
    if ends is None:
        return None
    return ends.tolist() if has_values(ends) else [packed.shape[0]]


def check_pse_type(pse_type: int, q_start_idx: list[int] | None, kv_start_idx: list[int] | None) -> int:
    check_choice("pse_type", pse_type, range(4))
    unbuilt(pse_type=pse_type > 1, q_start_idx=any(q_start_idx or ()), kv_start_idx=any(kv_start_idx or ()))
    return pse_type


# inner_precise, gen_mask_parallel and sync choose how the card computes, and not what.
@fused_op(differentiable=True, depends="lengths", is_random=True)
def npu_fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, pse: Tensor | None = None,
    padding_mask: Tensor | None = None, atten_mask: Tensor | None = None, scale: float = 1.0, keep_prob: float = 1.0,
    pre_tockens: int = masks.UNLIMITED, next_tockens: int = masks.UNLIMITED, inner_precise: int = 0,
    prefix: list[int] | None = None, actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None, sparse_mode: int = 0, gen_mask_parallel: bool = True, sync: bool = False,
    softmax_layout: str = "", sink: Tensor | None = None, dropout_mask: Tensor | None = None, seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, SymInt]:  # fmt: skip
    """Attention, the softmax's maxima and sums, an empty tensor, and the dropout mask's seed, offset and length."""
    unbuilt(padding_mask=padding_mask)
    call = Call(
        query, key, value, head_num, input_layout.upper(), pse, atten_mask, scale, keep_prob, pre_tockens, next_tockens,
        prefix, actual_seq_qlen, actual_seq_kvlen, sparse_mode, softmax_layout, sink,
    )  # fmt: skip
    return _forward(call, dropout_mask, seed, offset)


@fused_op(differentiable=True, depends="lengths", is_random=True)
def npu_fusion_attention_v2(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, *, pse: Tensor | None = None,
    padding_mask: Tensor | None = None, atten_mask: Tensor | None = None, query_rope: Tensor | None = None,
    key_rope: Tensor | None = None, scale: float = 1.0, keep_prob: float = 1.0, pre_tokens: int = masks.UNLIMITED,
    next_tokens: int = masks.UNLIMITED, inner_precise: int = 0, prefix: list[int] | None = None,
    actual_seq_qlen: list[int] | None = None, actual_seq_kvlen: list[int] | None = None, sparse_mode: int = 0,
    gen_mask_parallel: bool = True, sync: bool = False, pse_type: int = 1, q_start_idx: list[int] | None = None,
    kv_start_idx: list[int] | None = None, softmax_layout: str = "", sink: Tensor | None = None,
    dropout_mask: Tensor | None = None, seed: int = 0, offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, SymInt]:  # fmt: skip
    """`npu_fusion_attention` with separate rotary parts, and a choice of when `pse` is added."""
    unbuilt(padding_mask=padding_mask)
    call = Call(
        query, key, value, head_num, input_layout.upper(), pse, atten_mask, scale, keep_prob, pre_tokens, next_tokens,
        prefix, actual_seq_qlen, actual_seq_kvlen, sparse_mode, softmax_layout, sink, query_rope, key_rope,
        check_pse_type(pse_type, q_start_idx, kv_start_idx),
    )  # fmt: skip
    return _forward(call, dropout_mask, seed, offset)


class _WholeCalls(torch.autograd.Function):
    """One call each way, so that a captured or compiled graph reads the lengths and draws the mask at each replay."""

    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], *learned: Tensor | None) -> Any:
        with below_autograd():
            results = torch.ops.npu.npu_fusion_attention_v3(**dict(zip(_LEARNED, learned, strict=True)), **options)
        ctx.options = options
        ctx.save_for_backward(*results, *learned)
        ctx.mark_non_differentiable(*results[1:])
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        names = "attention_in", "softmax_max", "softmax_sum", "softmax_in", "seed", "offset", *_LEARNED
        options = {"scale_value" if name == "scale" else name: value for name, value in ctx.options.items()}
        saved = dict(zip(names, ctx.saved_tensors, strict=True))
        grads = torch.ops.npu.npu_fusion_attention_grad_v3(dy=dy, **saved, **options)
        return None, *(grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad[1:], strict=True))


def _v3_with_gradient(*args: Any) -> Any:
    options = dict(zip(npu_fusion_attention_v3.__annotations__, args, strict=False))
    learned = [options.pop(name, None) for name in _LEARNED]
    return _WholeCalls.apply(options, *learned)


@fused_op(differentiable=True, depends="values", autograd=_v3_with_gradient, is_random=True)
def npu_fusion_attention_v3(
    query: Tensor, key: Tensor, value: Tensor, head_num: int, input_layout: str, pse: Tensor | None = None,
    padding_mask: Tensor | None = None, atten_mask: Tensor | None = None, scale: float = 1.0, keep_prob: float = 1.0,
    pre_tockens: int = masks.UNLIMITED, next_tockens: int = masks.UNLIMITED, inner_precise: int = 0,
    prefix: list[int] | None = None, actual_seq_qlen: HostTensor | None = None,
    actual_seq_kvlen: HostTensor | None = None, sparse_mode: int = 0, gen_mask_parallel: bool = True,
    sync: bool = False, softmax_layout: str = "", sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """`npu_fusion_attention` with tensors for the lengths, the seed and the offset, so that it can be captured."""
    unbuilt(padding_mask=padding_mask)
    call = Call(
        query, key, value, head_num, input_layout.upper(), pse, atten_mask, scale, keep_prob, pre_tockens, next_tockens,
        prefix, host_ends(actual_seq_qlen, query), host_ends(actual_seq_kvlen, key), sparse_mode, softmax_layout, sink,
    )  # fmt: skip
    seed, offset = dropout.next_seed(query.device) if keep_prob < 1 and has_values(query) else (0, 0)
    out, largest, total, empty = _tensors(call, call.sequences(), (seed, offset))
    seeds, offsets = (query.new_full([1], number, dtype=torch.int64) for number in (seed, offset))
    return out, largest, total, empty, seeds, offsets
