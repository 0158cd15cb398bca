"""Proofs about integer scalars, such as `i * 8 + min(100 - i * 8, 8) <= 100` for every value of the counter i.

A scalar becomes a sum of multiples of atoms: counters, minima, quotients, and whatever is not understood. An upper
bound comes from replacing the atoms by their own bounds, the most composite first, so that related terms cancel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

import torch

from foothill.kernel import ir
from foothill.kernel.bounds import Bounds, Range

Number = int | Fraction
MOST_CASES = 400  # of one proof; each minimum or maximum doubles them


@dataclass(frozen=True)
class Linear:
    constant: Number = 0
    terms: Mapping[ir.Value, Number] = field(default_factory=dict)

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.constant + other, self.terms)
        terms = {atom: self.terms.get(atom, 0) + other.terms.get(atom, 0) for atom in {**self.terms, **other.terms}}
        return Linear(self.constant + other.constant, {atom: factor for atom, factor in terms.items() if factor})

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def __mul__(self, factor: Number) -> Linear:
        terms = {atom: own * factor for atom, own in self.terms.items()} if factor else {}
        return Linear(self.constant * factor, terms)

    def only(self, wanted: Callable[[ir.Value], bool]) -> Linear:
        """The constant, and the terms of the atoms that are `wanted`."""
        return Linear(self.constant, {atom: factor for atom, factor in self.terms.items() if wanted(atom)})


class Prover(Bounds):
    """Takes data and arguments to hold anything that their types allow. Arithmetic that may wrap is an atom."""

    def __init__(self, may_wrap: bool = True) -> None:
        super().__init__({})
        self._may_wrap = may_wrap
        self._wrapping: set[ir.Value] = set()
        self._forms: dict[ir.Value, Linear] = {}
        self._depths: dict[ir.Node, int] = {}
        self._cases_left = 0

    def _derive(self, value: ir.Value) -> Range:
        if value.dtype == torch.bool:
            return 0, 1
        limits = torch.iinfo(value.dtype)
        low, high = (-math.inf, math.inf) if isinstance(value, ir.Argument) else super()._derive(value)
        if limits.min <= low and high <= limits.max:
            return low, high
        self._wrapping.add(value)
        return limits.min, limits.max

    def linear(self, dim: ir.Dim) -> Linear:
        if isinstance(dim, int):
            return Linear(dim)
        if dim not in self._forms:
            self._forms[dim] = self._expand(dim)
        return self._forms[dim]

    def _expand(self, value: ir.Value) -> Linear:
        low, high = self.range(value)
        if low == high and not isinstance(value, ir.Index):
            return Linear(int(low))
        match self._arithmetic(value):
            case "add", [left, right]:
                return left + right
            case "sub", [left, right]:
                return left - right
            case "neg", [only]:
                return only * -1
            case "mul", [left, right] if not (left.terms and right.terms):
                return left * right.constant if left.terms else right * left.constant
        return Linear(0, {value: 1})

    def _arithmetic(self, value: ir.Value) -> tuple[str, list[Linear]]:
        """The operation and its operands, if it is exact integer arithmetic."""
        self.range(value)
        exact = not (self._may_wrap and value in self._wrapping)
        if exact and isinstance(value, ir.Pointwise) and all(item.dtype == torch.int64 for item in value.operands):
            return value.op, [self.linear(operand) for operand in value.operands]
        return "", []

    def at_most(self, small: Linear, large: Linear) -> bool:
        return self.greatest(small - large) <= 0

    def least(self, form: Linear) -> int:
        return -self.greatest(form * -1)

    def greatest(self, form: Linear) -> int:
        self._cases_left = MOST_CASES
        return math.floor(self._greatest(form))

    def _greatest(self, form: Linear) -> Number:
        self._cases_left -= 1
        if not form.terms or self._cases_left < 0:
            return form.constant + sum(self._extreme(atom, factor) for atom, factor in form.terms.items())
        atom = max(form.terms, key=lambda atom: (self._needs_every_case(atom, form.terms[atom]), self._depth(atom)))
        factor = form.terms[atom]
        rest = form.only(lambda other: other is not atom)
        bounds = [self._greatest(rest + bound * factor) for bound in self._bounds(atom, factor)]
        return max(bounds) if self._needs_every_case(atom, factor) else min(bounds)

    def _needs_every_case(self, atom: ir.Value, factor: Number) -> bool:
        """A maximum is below a bound only if both its operands are. For a minimum, either one will do."""
        return self._arithmetic(atom)[0] == ("maximum" if factor > 0 else "minimum")

    def _bounds(self, atom: ir.Value, factor: Number) -> Iterator[Linear]:
        """What the atom may be replaced by: upper bounds if its factor is positive, else lower ones."""
        match self._arithmetic(atom):
            case (("minimum" | "maximum"), operands):
                yield from operands
                return
            case "floordiv", [dividend, divisor] if not divisor.terms and divisor.constant > 0:
                yield (dividend if factor > 0 else dividend - divisor + 1) * Fraction(1, int(divisor.constant))
        if isinstance(atom, ir.Index) and factor > 0:
            yield self.linear(atom.count) - 1
        yield Linear(int(self.range(atom)[factor > 0]))

    def _extreme(self, atom: ir.Value, factor: Number) -> Number:
        return factor * int(self.range(atom)[factor > 0])

    def _depth(self, node: ir.Node) -> int:
        if node not in self._depths:
            self._depths[node] = 1 + max(map(self._depth, ir.references(node)), default=0)
        return self._depths[node]
