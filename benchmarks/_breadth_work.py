"""The work of the breadth suite. Each function's parameters name its operands."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Size(NamedTuple):
    shape: tuple[int, int, int, int]
    is_transposed: bool = False


SIZES = {
    "small": Size((2, 6, 10, 20)),
    "large": Size((5, 40, 72, 136)),
    "transposed": Size((3, 14, 211, 54), is_transposed=True),
    "short rows": Size((5, 12, 1501, 4)),
}


@functools.cache
def operand(name: str, size: Size, dtype: torch.dtype) -> torch.Tensor:
    batch, channels, height, width = shape = size.shape
    match name:
        case "x" | "y":
            whole = torch.randn(shape).to(dtype)
            return whole.mT.contiguous().mT if size.is_transposed else whole
        case "positive":
            return operand("x", size, dtype).abs() + 0.5
        case "mask":
            return torch.rand(shape) < 0.5
        case "integers":
            return torch.randint(1, 1000, shape)
        case "columns":
            return torch.randint(width, shape)
        case "rows":
            return torch.randperm(height)
        case "labels":
            return torch.randint(width, (batch * channels * height,))
    shapes = {
        "row": (width,),
        "channel": (channels,),
        "matrix": (3 * width, width),
        "filters": (channels + 2, channels, 3, 3),
        "taps": (channels, 1, 3, 3),
    }
    return (torch.randn(shapes[name]) / 4).to(dtype)


def _written(x, y):
    result = x.clone()
    result[:, ::2] += y[:, ::2]
    return result.mul_(2)


WORK: dict[str, dict[str, Callable[..., torch.Tensor]]] = {
    "Pointwise": {
        "add": lambda x, y: x + y,
        "broadcast": lambda x, row, channel: x * row + channel[:, None, None],
        "divide": lambda x, positive: x / positive,
        "relu": lambda x: x.relu(),
        "gelu": lambda x: F.gelu(x),
        "gated silu": lambda x, y: F.silu(x) * y,
        "tanh": lambda x: x.tanh(),
        "log and root": lambda positive: positive.log() + positive.sqrt(),
        "power": lambda positive: positive**1.7,
        "sine": lambda x: x.sin(),
        "arctangent": lambda x: x.atan(),
        "clamp": lambda x: x.clamp(-1, 1),
        "where": lambda x, y, mask: torch.where(mask, x, y),
        "compare": lambda x, y: x > y,
        "cast": lambda x: (x * 8).to(torch.int32),
        "integers": lambda integers: integers * 3 // 7 % 5,
        "in place": _written,
    },
    "Reductions": {
        "sum": lambda x: x.sum(),
        "row means": lambda x: x.mean(-1),
        "column sums": lambda x: x.sum(-2),
        "channel means": lambda x: x.mean((0, 2, 3)),
        "amax": lambda x: x.amax(-1),
        "argmax": lambda x: x.argmax(-1),
        "variance": lambda x: x.var(-1),
        "vector norm": lambda x: torch.linalg.vector_norm(x, dim=1),
        "any": lambda mask: mask.any(-1),
        "cumsum": lambda x: x.cumsum(-1),
        "topk": lambda x: x.topk(2).values,
    },
    "Norms and losses": {
        "softmax": lambda x: x.softmax(-1),
        "channel softmax": lambda x: x.softmax(1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "layer norm": lambda x, row: F.layer_norm(x, row.shape, row, row),
        "RMSNorm": lambda x, row: F.rms_norm(x, row.shape, row, 1e-6),
        "group norm": lambda x, channel: F.group_norm(x, 2, channel, channel),
        "batch norm": lambda x, channel: F.batch_norm(x, None, None, channel, channel, training=True),
        "cross entropy": lambda x, labels: F.cross_entropy(x.flatten(0, 2).float(), labels),
        "squared error": lambda x, y: F.mse_loss(x, y),
    },
    "Movement": {
        "permute": lambda x: x.permute(0, 2, 3, 1).contiguous(),
        "slice": lambda x: x[:, 1:, :, ::2].contiguous(),
        "cat": lambda x, y: torch.cat([x, y], -1),
        "stack": lambda x, y: torch.stack([x, y], -1),
        "pad": lambda x: F.pad(x, (1, 2, 2, 1)),
        "flip": lambda x: x.flip(-1),
        "roll": lambda x: x.roll(3, 2),
        "repeat": lambda x: x.repeat(1, 1, 1, 2),
        "tril": lambda x: x.tril(),
        "index_select": lambda x, rows: x.index_select(2, rows),
        "gather": lambda x, columns: x.gather(-1, columns),
        "embedding": lambda matrix, labels: F.embedding(labels, matrix),
    },
    "Products": {
        "linear": lambda x, matrix: F.linear(x, matrix),
        "batched": lambda x, y: x.mT @ y,
        "by a vector": lambda x, row: x @ row,
        "attention": lambda x, y: F.scaled_dot_product_attention(x[:, :, :200], y, y),
        "convolution": lambda x, filters: F.conv2d(x, filters, padding=1),
        "strided convolution": lambda x, filters: F.conv2d(x, filters, stride=2),
        "depthwise": lambda x, taps: F.conv2d(x, taps, padding=1, groups=taps.shape[0]),
    },
    "Images": {
        "max pool": lambda x: F.max_pool2d(x, 3, 2, 1),
        "average pool": lambda x: F.avg_pool2d(x, 2),
        "nearest": lambda x: F.interpolate(x, scale_factor=2),
        "bilinear": lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear"),
    },
}
