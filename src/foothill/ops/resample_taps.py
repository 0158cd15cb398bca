"""Which input positions each output position of `F.interpolate` reads on one axis, and with what weights.

Coordinates are worked out in float32, in torch's order of operations, so that the same positions come out.
"""

from typing import NamedTuple

import numpy as np

_CUBIC_SHARPNESS = -0.75
_HALF = np.float32(0.5)


class Taps(NamedTuple):
    positions: np.ndarray  # int32 [taps, output size], all inside the input
    weights: np.ndarray | None  # float32, of the same shape; None for one tap that is copied


def taps(mode: str, size_in: int, size_out: int, align_corners: bool, scale: float | None) -> Taps | None:
    """None if the axis stays as it is."""
    outputs = np.arange(size_out, dtype=np.float32)
    if align_corners:
        step = np.float32(size_in - 1) / np.float32(size_out - 1) if size_out > 1 else np.float32(0)
    else:
        step = np.float32(1 / scale) if scale and scale > 0 else np.float32(size_in) / np.float32(size_out)
    if size_in == size_out and (mode == "linear" or step == 1):
        return None
    if mode.startswith("nearest"):
        nearest = np.floor((outputs + _HALF if mode == "nearest-exact" else outputs) * step)
        return Taps(_inside(nearest[None], size_in), None)
    # Rounded once, as by the fused multiply-add that torch's compilers emit.
    source = step * outputs if align_corners else (np.float64(step) * (outputs + _HALF) - 0.5).astype(np.float32)
    if mode == "linear":
        source = np.maximum(source, 0)
    left = np.minimum(np.floor(source), size_in - 1)
    fraction = np.clip(source - left, 0, 1)
    if mode == "linear":
        return Taps(_inside(left.astype(np.int64) + [[0], [1]], size_in), np.stack([1 - fraction, fraction]))
    offsets = np.arange(-1, 3)[:, None]
    return Taps(_inside(left + offsets, size_in), _cubic(np.abs(offsets - fraction)).astype(np.float32))


def _inside(positions: np.ndarray, size: int) -> np.ndarray:
    return np.clip(positions.astype(np.float64), 0, size - 1).astype(np.int32)


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys' convolution kernel."""
    a = _CUBIC_SHARPNESS
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, far)
