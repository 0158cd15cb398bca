"""`pixel_unshuffle` of an empty tensor, which torch's CPU kernel returns in the shape that it came in."""

from typing import Any

import torch

from foothill.ops.registry import lowers
from foothill.runtime.tape import TapeBuilder, View


@lowers(torch.ops.aten.pixel_unshuffle.default)
def _unshuffle_nothing(tape: TapeBuilder, x: View, factor: int) -> Any:
    if x.numel or x.ndim < 3 or factor < 1 or any(size % factor for size in x.shape[-2:]):
        return NotImplemented
    *outer, channels, height, width = x.shape
    return tape.empty(x.dtype, (*outer, channels * factor**2, height // factor, width // factor))
