"""`TestCase`, with the card's notions of "equal"."""

import math
import os
import random
import unittest
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Number
from typing import Any

import expecttest
import numpy as np
import torch
from torch_npu.testing.common_utils import is_iterable, set_npu_device

_SCALARS = (Number, np.bool_)
_PART = 1 << 15


def run_tests() -> None:
    unittest.main()


class TestCase(expecttest.TestCase):
    maxDiff = None
    precision = 1e-5
    exact_dtype = False
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        torch.manual_seed(seed)
        random.seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fail if more than a fraction p of the elements differ by over p, both absolutely and relatively.

        p is `prec16` for float16 and `prec` otherwise. In bfloat16, every element must be within `prec16`.
        """
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for left, right in zip(x, y, strict=False):  # the card's version also stops at the shorter
                self.assertRtolEqual(left, right, prec, prec16, auto_trans_dtype, message)
            return
        left, right = _on_host(x, like=y), _on_host(y, like=x)
        if auto_trans_dtype:
            left = left.to(right.dtype)
        if fault := _rtol_fault(left, right, prec, prec16):
            self.fail(self._formatMessage(message, fault))

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str | None = "",
        allow_inf: bool | None = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Compare nested containers, with an absolute tolerance. A string in place of `prec` is the message."""
        tolerance, message = self._tolerance_and_message(prec, message)
        exact = self.exact_dtype if exact_dtype is None else exact_dtype
        if fault := _difference(x, y, tolerance, bool(allow_inf), exact):
            self.fail(self._formatMessage(message, fault))

    def assertNotEqual(  # type: ignore[override]
        self, x: Any, y: Any, prec: float | str | None = None, message: str | None = ""
    ) -> None:
        tolerance, message = self._tolerance_and_message(prec, message)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            same = _difference(x, y, tolerance, allow_inf=True, exact_dtype=False) is None
        else:
            same = x == y
        if same:
            self.fail(self._formatMessage(message, f"{x!r} equals {y!r}"))

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg, allow_inf)

    def assertTensorsSlowEqual(
        self, x: torch.Tensor, y: torch.Tensor, prec: float | None = None, message: str = ""
    ) -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        self.assertTrue(any(item is obj for item in iterable), f"{obj!r} is not among the objects")

    def assertWarns(self, call_fn: Callable[[], Any], msg: str = "") -> None:  # type: ignore[override]
        self.assertTrue(_warnings_from(call_fn), msg or "there was no warning")

    def assertNotWarn(self, call_fn: Callable[[], Any], msg: str = "") -> None:
        self.assertListEqual(_warnings_from(call_fn), [], msg)

    def _tolerance_and_message(self, prec: float | str | None, message: str | None) -> tuple[float, str | None]:
        if isinstance(prec, str):
            return self.precision, message or prec
        return self.precision if prec is None else prec, message or None


def _warnings_from(call: Callable[[], Any]) -> list[str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught]


def _on_host(value: Any, like: Any = None) -> torch.Tensor:
    """Comparing on the CPU keeps the device under test, and its rules, out of the verdict."""
    if isinstance(value, torch.Tensor):
        host = value.detach().cpu()
        return host.dequantize() if host.is_quantized else host.to_dense()
    if isinstance(value, Sequence) and isinstance(like, torch.Tensor):
        return torch.tensor(value, dtype=like.dtype)
    return torch.from_numpy(np.array(value))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _gaps(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """The distance between elements. It is 0 between two NaNs, and infinite between a NaN and a number."""
    wide_x, wide_y = _widened(x), _widened(y)
    gaps = (wide_x - wide_y).abs().nan_to_num(nan=math.inf, posinf=math.inf)
    if x.dtype == torch.int64:
        gaps = gaps.maximum((x != y).double())  # float64 cannot tell large integers apart
    else:
        gaps = gaps.masked_fill((wide_x == wide_y) | (wide_x.isnan() & wide_y.isnan()), 0)
    return gaps


def _rtol_fault(x: torch.Tensor, y: torch.Tensor, prec: float, prec16: float) -> str | None:
    if x.shape != y.shape:
        return f"shape error: {tuple(x.shape)} and {tuple(y.shape)}"
    if x.dtype != y.dtype:
        return f"dtype error: {x.dtype} and {y.dtype}"
    tolerance, floor = (prec16, 6e-8) if x.dtype == torch.float16 else (prec, 1e-9)
    is_close, largest, absolute, relative = True, 0.0, 0, 0
    for left, right in _unequal_parts(x, y):
        wide_left, wide_right = _widened(left), _widened(right)
        if not torch.equal(wide_left.isnan(), wide_right.isnan()):
            return "result error: the NaNs are in different places"
        gaps = _gaps(left, right)
        largest = max(largest, gaps.max().item())
        if x.dtype in (torch.bool, torch.bfloat16):
            is_close &= x.dtype == torch.bfloat16 and torch.allclose(left, right, rtol=prec16, atol=prec16)
        else:
            absolute += int(torch.count_nonzero(gaps > tolerance))
        sizes = wide_left.abs().maximum(wide_right.abs()).nan_to_num(0) + floor
        relative += int(torch.count_nonzero(gaps / sizes > tolerance))
    is_close &= min(absolute, relative) <= x.numel() * tolerance
    return None if is_close else f"result error: elements differ by up to {largest:g}"


def _unequal_parts(x: torch.Tensor, y: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Tests compare hundreds of megabytes, so widen only what differs, and in parts that fit the cache."""
    pairs = zip(x.flatten().split(_PART), y.flatten().split(_PART), strict=True)
    return (pair for pair in pairs if not torch.eq(*pair).all())


def _difference(x: Any, y: Any, tolerance: float, allow_inf: bool, exact_dtype: bool) -> str | None:
    """Describe the first difference between two nested values, if they have one."""
    if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
        return _tensor_difference(x, y, tolerance, allow_inf, exact_dtype)
    if isinstance(x, _SCALARS) or isinstance(y, _SCALARS):
        return _number_difference(x, y, tolerance, allow_inf)
    if isinstance(x, OrderedDict) and isinstance(y, OrderedDict):
        x, y = x.items(), y.items()
    elif isinstance(x, dict) and isinstance(y, dict):
        if x.keys() != y.keys():
            return f"the keys differ: {list(x)} and {list(y)}"
        x, y = list(x.values()), [y[key] for key in x]
    if isinstance(x, str | bytes | set) or not (is_iterable(x) and is_iterable(y)):
        return None if x == y else f"{x!r} != {y!r}"
    if len(x) != len(y):
        return f"the lengths differ: {len(x)} and {len(y)}"
    faults = (_difference(left, right, tolerance, allow_inf, exact_dtype) for left, right in zip(x, y, strict=True))
    return next(filter(None, faults), None)


def _number_difference(x: Any, y: Any, tolerance: float, allow_inf: bool) -> str | None:
    x, y = (value.item() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value for value in (x, y))
    if isinstance(x, int | float | complex) and isinstance(y, int | float | complex):
        if math.inf in (abs(x), abs(y)) and not allow_inf:
            return f"expected finite numbers, not {x} and {y}"
        if abs(x - y) <= tolerance:
            return None
    return None if x == y else f"{x!r} != {y!r}"


def _tensor_difference(
    x: torch.Tensor, y: torch.Tensor, tolerance: float, allow_inf: bool, exact_dtype: bool
) -> str | None:
    if x.shape != y.shape:
        return f"the shapes differ: {tuple(x.shape)} and {tuple(y.shape)}"
    if x.layout != y.layout or x.is_quantized != y.is_quantized or (exact_dtype and x.dtype != y.dtype):
        return f"the types differ: {x.dtype} ({x.layout}) and {y.dtype} ({y.layout})"
    if x.numel() == 0:
        return None
    left = _on_host(x)
    if x.is_cpu and x.dtype in (torch.float16, torch.bfloat16):
        left = left.float()
    if not allow_inf and _widened(left).isinf().any():
        return "expected finite elements; pass allow_inf=True to compare infinities"
    gap = _gaps(left, _on_host(y).to(left.dtype)).max().item()
    return None if gap <= tolerance else f"elements differ by up to {gap:g}, and {tolerance:g} is allowed"
