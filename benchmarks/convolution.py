"""Convolutions on the device, against the machine's measured peak and against torch on the CPU.

Work is counted as for the direct sum, so Winograd's method can pass 100% of the peak.
"""

import math
from collections.abc import Sequence

import torch

from benchmarks._products import Problem, against_peak, against_torch, compiled

# the input's shape, and the outputs
MODEL_SIZES = (((1, 128, 32, 32), 128), ((1, 320, 32, 32), 320), ((8, 64, 56, 56), 64), ((8, 256, 14, 14), 256))


def layer(
    shape: Sequence[int],
    outputs: int,
    taps: int = 3,
    stride: int = 1,
    groups: int = 1,
    transposed: bool = False,
    channels_last: bool = False,
    trains: bool = False,
) -> Problem:
    (batch, inputs, *space), rank = shape, len(shape) - 2
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    settings = ([stride] * rank, [(taps - 1) // 2] * rank, [1] * rank, transposed, [0] * rank, groups)

    def make() -> list[torch.Tensor]:
        x = torch.randn(batch, *space, inputs).movedim(-1, 1) if channels_last else torch.randn(shape)
        return [
            tensor.requires_grad_(trains)
            for tensor in (x, torch.randn(*channels, *[taps] * rank), torch.randn(outputs))
        ]

    def call(*tensors: torch.Tensor) -> object:
        out = torch.convolution(*tensors, *settings)
        return torch.autograd.grad(out, tensors[:2], out.detach() / 64) if trains else out

    notes = {f"stride {stride}": stride > 1, f"{groups} groups": groups > 1, "transposed": transposed}
    notes |= {"channels last": channels_last, "with gradients": trains}
    name = ", ".join(
        [f"{'×'.join(map(str, shape))} to {outputs}", f"{taps} taps", *(note for note, holds in notes.items() if holds)]
    )
    positions = batch * math.prod(space) / (1 if transposed else stride**rank)
    return Problem(name, call, make, (6e-9 if trains else 2e-9) * positions * math.prod(channels) * taps**rank)


def main() -> None:
    against_peak("Convolutions, eager", [layer(*sizes) for sizes in MODEL_SIZES])
    against_peak("Convolutions, compiled", [layer(*sizes, channels_last=True) for sizes in MODEL_SIZES], compiled)
    against_peak("Convolutions with gradients", [layer(*sizes, trains=True) for sizes in MODEL_SIZES[::3]])
    others = [
        layer((1, 1, 5, 5), 1),
        layer((16, 1, 28, 28), 8, taps=5),
        layer((1, 3, 33, 35), 3),
        layer((1, 3, 64, 64), 64, taps=7, stride=2),
        layer((1, 128, 32, 32), 3),
        layer((1, 256, 4, 4), 256),
        layer((1, 256, 14, 14), 64, taps=1),
        layer((1, 64, 28, 28), 128, taps=1, stride=2),
        layer((1, 128, 14, 14), 128, groups=32),
        layer((1, 96, 56, 56), 96, groups=96),
        layer((1, 384, 7, 7), 384, taps=7, groups=384),
        layer((1, 96, 28, 28), 96, taps=5, stride=2, groups=96, channels_last=True),
        layer((1, 64, 8, 8), 32, taps=4, stride=2, transposed=True),
        layer((1, 80, 300), 96),
        layer((2, 512, 100), 512, taps=4, groups=512),
        layer((1, 16, 8, 8, 8), 16),
        layer((4, 16, 12, 12), 16, trains=True),
    ]
    against_torch("Convolutions, tiny and odd", others)
