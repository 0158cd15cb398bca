"""What a program should give, by torch on the CPU, and how far off a rounded value may be."""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fuzz.programs import Program, execute, is_rounded, operands_of, target_of

Results = dict[str, torch.Tensor]
_SUMMING_ERROR = 8 * torch.finfo(torch.float32).eps  # beside the largest value that a line touches


def on_cpu(program: Program, in_float64: bool = False, noise: str | None = None) -> Results:
    """With `in_float64`, each rounded value is rounded only once. With `noise`, it is then moved by about as much."""
    inputs = program.tensors()
    values = dict(zip(program.parameters, inputs, strict=True))
    generator = torch.Generator().manual_seed(0)

    def disturbed(value: torch.Tensor, operands: list[torch.Tensor]) -> torch.Tensor:
        # Few values are distinct, so errors may well all have one sign.
        signs = torch.randint(2, value.shape, generator=generator) * 2 - 1 if noise == "random" else 1
        return value + (signs * _rounding_error(value.detach(), operands)).to(value.dtype)

    for line in program.lines:
        name, result = target_of(line), execute(line, values)
        if name is None:
            continue
        if in_float64 and is_rounded(name):
            operands = {other: values[other] for other in operands_of(line)}
            wide = {other: x.double() if x.is_floating_point() else x for other, x in operands.items()}
            with sdpa_kernel(SDPBackend.MATH):  # the flash kernel may give zeros for a row whose scores are NaN
                result = execute(line, wide).to(result.dtype)
            result = disturbed(result, list(operands.values())) if noise else result
        if noise and result.requires_grad:
            result.register_hook(lambda gradient: None if gradient is None else disturbed(gradient, []))
        values[name] = result
    return program.results(tuple(values[name] for name in program.outputs), inputs)


def _differs(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return (got != want) & ~(got.isnan() & want.isnan())


def _largest(value: torch.Tensor) -> float:
    return value.detach().float().nan_to_num(0, 0, 0).abs().max().item() if value.numel() else 0.0


def _rounding_error(value: torch.Tensor, operands: list[torch.Tensor]) -> torch.Tensor:
    scale = max([1.0, _largest(value), *map(_largest, operands)])
    return torch.finfo(value.dtype).eps * value.float().nan_to_num(0, 0, 0).abs() + _SUMMING_ERROR * scale


class Reference:
    """A value is right if it is torch's, or about as near to the float64 result as rounding each line leaves it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.results = on_cpu(program)

    @functools.cached_property
    def _in_float64(self) -> list[Results]:
        return [on_cpu(self._program, True, noise) for noise in (None, "random", "upwards")]

    @functools.cached_property
    def _without_onednn(self) -> Results:
        """Its bfloat16 convolution pads the filter with zeros, which spreads an infinity as NaN."""
        with torch.backends.mkldnn.flags(enabled=False):
            return on_cpu(self._program)

    def difference(self, name: str, got: torch.Tensor) -> str | None:
        want = self.results[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{name} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
        if torch.equal(got, want):
            return None
        wrong = _differs(got, want)
        if is_rounded(name):
            wrong &= ~((got.float() - want.float()).abs() <= _rounding_error(want, []))
            if wrong.any():
                wrong &= ~self._is_near_float64(name, got)
        if not wrong.any() or not _differs(got, self._without_onednn[name]).any():
            return None
        first = tuple(wrong.nonzero()[0].tolist())
        precise = f" ({self._in_float64[0][name][first].item()} in float64)" if is_rounded(name) else ""
        return (
            f"{name} differs in {int(wrong.sum())} of {wrong.numel()} elements. "
            f"At {list(first)} it is {got[first].item()}, not {want[first].item()}{precise}."
        )

    def _is_near_float64(self, name: str, got: torch.Tensor) -> torch.Tensor:
        precise, *disturbed = (results[name] for results in self._in_float64)
        spread = max(_largest(other.double() - precise.double()) for other in (*disturbed, self.results[name]))
        tolerance = 2 * max(spread, _largest(_rounding_error(precise, [])))
        return torch.isclose(got.double(), precise.double(), rtol=0, atol=tolerance, equal_nan=True)
