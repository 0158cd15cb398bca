"""How sparse attention chooses its blocks. Tensors are BNSD, and a choice is [B, N, query blocks, key blocks]."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_PATCH = 8  # the side of the squares into which a frame's tokens are regrouped
_STRIDE = 8  # ada_bsa samples one antidiagonal from each square of scores with this side


def in_blocks(x: Tensor, size: int, dim: int) -> Tensor:
    """Split dimension `dim`, which is negative, into blocks of `size`. The last block is padded with zeros."""
    if padding := -x.shape[dim] % size:
        x = F.pad(x, (0, 0) * (-dim - 1) + (0, padding))
    return x.unflatten(dim, (-1, size))


def patch_order(shape: Sequence[int] | None, text: int, tokens: int, device: torch.device) -> Tensor:
    """The tokens' indices with each frame in square patches, so that a block holds neighbours, and the text last."""
    indices = torch.arange(tokens, device=device)
    parts = [indices[text:]]
    if shape is not None:
        _, height, width = shape
        frames = indices[text:].view(*shape)
        tall, wide = height - height % _PATCH, width - width % _PATCH
        # MindIE-SD leaves the first frame as it is when the patches do not cover a frame.
        kept = 0 if (tall, wide) == (height, width) else 1
        rest = frames[kept:]
        patches = rest[:, :tall, :wide].reshape(len(rest), tall // _PATCH, _PATCH, wide // _PATCH, _PATCH)
        pieces = (patches.transpose(2, 3), rest[:, tall:], rest[:, :tall, wide:])
        parts = [frames[:kept].flatten(), torch.cat([piece.flatten(1) for piece in pieces], 1).flatten()]
    return torch.cat([*parts, indices[:text]])


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def protected_blocks(shape: Sequence[int] | None, text: int, tokens: int, size: int, device: torch.device) -> Tensor:
    """Which blocks hold text or part of the first frame, once the tokens are in `patch_order`."""
    place = torch.arange(tokens, device=device)
    first_frame = 0 if shape is None else shape[1] * shape[2]
    return in_blocks((place < first_frame) | (place >= tokens - text), size, -1).any(-1)


def allowed_blocks(visible: Tensor | None, causal: bool, query_order: Tensor, key_order: Tensor, size: int) -> Tensor:
    """The pairs of blocks that the masks do not hide altogether. No share of the choice is spent on the others."""
    last_query = in_blocks(query_order, size, -1).amax(-1)
    # Counted from the end, so that the padding is never the first.
    first_key = len(key_order) - in_blocks(len(key_order) - key_order, size, -1).amax(-1)
    allowed = first_key <= last_query[:, None]
    if not causal:
        allowed = torch.ones_like(allowed)
    if visible is not None:
        allowed = allowed & in_blocks(in_blocks(visible, size, -1).any(-1), size, -2).any(-2)
    return allowed


def own_blocks(query_order: Tensor, key_order: Tensor, size: int) -> Tensor:
    """The blocks that hold each query's latest key under a causal mask, so that every query has one to see."""
    queries, keys = len(query_order), len(key_order)
    rows = torch.arange(queries, device=query_order.device) // size
    columns = inverse(key_order)[query_order.clamp(max=keys - 1)] // size
    own = torch.zeros(-(-queries // size), -(-keys // size), dtype=torch.bool, device=query_order.device)
    return own.index_put_((rows, columns), own.new_ones(()))


def by_mean_score(q: Tensor, k: Tensor, allowed: Tensor, size: int, scale: float, sparsity: float) -> Tensor:
    """RainFusion: the blocks whose mean key scores highest against the mean query."""
    mean_keys = _block_means(k, size).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    scores = (_block_means(q, size) @ mean_keys.transpose(2, 3) * scale).masked_fill(~allowed, -torch.inf)
    best = scores.topk(max(1, math.ceil(scores.shape[-1] * (1 - sparsity))), dim=-1).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)


def _block_means(x: Tensor, size: int) -> Tensor:
    counts = in_blocks(x.new_ones(x.shape[2], 1, dtype=torch.float32), size, -2).sum(-2)
    return in_blocks(x, size, -2).sum(-2, dtype=torch.float32) / counts


def estimate_mass(q: Tensor, k: Tensor, allowed: Tensor, causal: bool, size: int, scale: float) -> Tensor:
    """Each block's share of the attention weights, estimated from an eighth of the scores."""
    runs = size // _STRIDE
    # The dot product of a reversed run of queries with a run of keys is the sum of their scores' antidiagonal.
    query_runs = in_blocks(q, _STRIDE, -2).flip(-2).flatten(-2)
    key_runs = in_blocks(k, _STRIDE, -2).flatten(-2)
    rows = torch.arange(query_runs.shape[2], device=q.device)[:, None]
    columns = torch.arange(key_runs.shape[2], device=q.device)
    heads = []
    for head in range(q.shape[1]):  # one at a time, since a video's scores are large even so
        keys = key_runs[:, head // (q.shape[1] // k.shape[1])]
        scores = (query_runs[:, head] @ keys.transpose(1, 2)).float() * (scale / _STRIDE)
        if causal:
            scores = scores.masked_fill(columns > rows, -torch.inf)
        heads.append(in_blocks(in_blocks(scores.softmax(-1), runs, -1).sum(-1), runs, -2).sum(-2))
    return torch.stack(heads, 1) * allowed


def by_mass(
    mass: Tensor, allowed: Tensor, threshold: float, sparsity: float, keep_first: bool | None, keep_last: bool | None
) -> Tensor:
    """ada_bsa: the fewest blocks that hold `threshold` of a row's mass, up to a 1 - `sparsity` share of them."""
    columns = mass.shape[-1]
    column = torch.arange(columns, device=mass.device)
    if keep_last:  # it stays anyway, so it takes no part in the ranking
        mass = mass.masked_fill(column == columns - 1, 0)
    ranked, order = mass.masked_fill(~allowed, -1).sort(dim=-1, descending=True)
    # The small addend keeps a product such as 10·(1 - 0.8) from being rounded down to 1.
    count = (allowed.sum(-1, keepdim=True) * (1 - sparsity) + 1e-3).long().clamp(min=1)
    if threshold < 1:
        running = ranked.clamp(min=0).cumsum(-1)
        count = torch.minimum(count, (running < threshold * running[..., -1:]).sum(-1, keepdim=True) + 1)
    chosen = torch.zeros_like(mass, dtype=torch.bool).scatter_(-1, order, (column < count).expand_as(order))
    if keep_first:
        chosen |= column == 0
    if keep_last:
        chosen |= column == columns - 1
    return chosen
