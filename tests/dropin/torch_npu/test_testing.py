"""Each assertion of torch_npu.testing passes what it should, and can fail."""

import math
import unittest
import warnings
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch_npu.testing import common_utils, decorator, testcase
from torch_npu.testing.common_distributed import skipIfUnsupportMultiNPU

from foothill.card import chips

ONES = torch.ones(20000)
NAN = torch.tensor([1.0, math.nan])
INF = torch.tensor([1.0, math.inf])


def spoiled(count):
    return torch.cat([torch.full((count,), 2.0), ONES[count:]])


@pytest.mark.parametrize(
    ("name", "passing", "failing"),
    [
        ("assertRtolEqual", (ONES, spoiled(2)), (ONES, spoiled(3))),
        ("assertRtolEqual", (ONES * 1e3, ONES * 1000.05), (ONES * 1e3, ONES * 1000.2)),
        ("assertRtolEqual", (ONES * 0, ONES * 5e-5), (ONES * 0, ONES * 2e-4)),
        ("assertRtolEqual", (ONES.half(), ONES.half() * 1.001), (ONES.half(), ONES.half() * 1.002)),
        ("assertRtolEqual", (ONES.bfloat16(), ONES.bfloat16()), (ONES.bfloat16(), spoiled(1).bfloat16())),
        ("assertRtolEqual", (ONES > 1, ONES > 1), (ONES > 1, spoiled(1) > 1)),
        ("assertRtolEqual", (ONES.long(), ONES.long()), (ONES.long(), spoiled(3).long())),
        ("assertRtolEqual", (NAN.numpy(), NAN.numpy()), (NAN.numpy(), NAN.flip(0).numpy())),
        ("assertRtolEqual", (INF, INF), (INF, INF * torch.tensor([1, -1]))),
        ("assertRtolEqual", (INF, INF), (INF, torch.ones(2))),
        ("assertRtolEqual", (ONES, ONES), (ONES, ONES[None])),
        ("assertRtolEqual", (ONES.half(), ONES, 1e-4, 1e-3, True), (ONES.half(), ONES)),
        ("assertRtolEqual", ([1.0, (2.0, 3.0)], [1.0, (2.0, 3.0)]), ([1.0, (2.0, 3.0)], [1.0, (2.0, 4.0)])),
        ("assertEqual", (ONES, ONES.double() + 5e-6), (ONES, spoiled(1))),
        ("assertEqual", (ONES, ONES + 0.05, 0.1), (ONES, ONES + 0.05, "a message")),
        ("assertEqual", (ONES, ONES, None, "", False, True), (ONES, ONES.half(), None, "", False, True)),
        ("assertEqual", (NAN, NAN), (NAN, torch.ones(2))),
        ("assertEqual", (INF, INF, None, "", True), (INF, INF)),
        (
            "assertEqual",
            (torch.tensor([2**60]), torch.tensor([2**60])),
            (torch.tensor([2**60]), torch.tensor([2**60 + 1])),
        ),
        ("assertEqual", (torch.tensor(2.0), 2), (torch.tensor(2.0), 3)),
        ("assertEqual", (np.bool_(True), True), (None, True)),
        ("assertEqual", ({"a": [1, "x"]}, {"a": (1.0, "x")}), ({"a": [1, "x"]}, {"a": [1, "y"]})),
        ("assertEqual", ({"a": 1, "b": 2}, {"b": 2, "a": 1}), (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1))),
        ("assertEqual", (np.ones(2), [1, 1]), (np.ones(2), [1, 1, 1])),
        ("assertNotEqual", (ONES, spoiled(1)), (ONES, ONES + 1e-6)),
        ("assertNotEqual", ("a", "b"), (3, 3)),
        ("assertAlmostEqual", (1.0, 1.001, 2), (1.0, 1.001, 4)),
        ("assertTensorsSlowEqual", (ONES, ONES + 0.05, 0.1), (ONES, ONES.half(), 0.1)),
        ("assertObjectIn", (ONES, [NAN, ONES]), (ONES, [ONES.clone()])),
        ("assertWarns", (lambda: warnings.warn("w", stacklevel=1),), (tuple,)),
        ("assertNotWarn", (tuple,), (lambda: warnings.warn("w", stacklevel=1),)),
    ],
)
def test_assertion_passes_and_fails(name, passing, failing):
    assertion = getattr(testcase.TestCase(), name)
    assertion(*passing)
    with pytest.raises(AssertionError):
        assertion(*failing)


def test_fixtures_make_equal_pairs():
    for host, device in (
        common_utils.create_common_tensor([np.float16, -1, (3, 5)], 2, 3),
        common_utils.create_dtype_tensor((3, 5), torch.int32, min_value=0, max_value=1, no_zero=True),
    ):
        assert device.is_npu and torch.equal(host, device.cpu()) and host.shape == (3, 5) and host.min() >= 1


def test_profile_check_sees_missing_and_unexpected_events():
    with torch.autograd.profiler.profile() as profile, torch.profiler.record_function("cached_copy"):
        ONES.neg()
    assert common_utils.check_operators_in_prof(["copy", "aten::neg"], profile) is True
    assert common_utils.check_operators_in_prof(["copy", "aten::abs"], profile) is False
    assert common_utils.check_operators_in_prof(["copy"], profile, ["aten::neg"]) is False


@pytest.mark.parametrize(
    ("runs", "skips"),
    [
        (common_utils.SupportedDevices(["Ascend910_93"]), common_utils.SupportedDevices(["Ascend910B"])),
        (common_utils.SkipIfNotGteCANNVersion("8.3.RC1"), common_utils.SkipIfNotGteCANNVersion("10.0.0")),
        (skipIfUnsupportMultiNPU(1), skipIfUnsupportMultiNPU(17)),
    ],
)
def test_conditions(runs, skips):
    with chips.use("a3"):
        assert runs(lambda: "ran")() == "ran"
        with pytest.raises(unittest.SkipTest):
            skips(lambda: "ran")()


def test_one_test_for_each_combination():
    @decorator.instantiate_tests
    class Suite:
        @decorator.Dtypes(torch.half, torch.int32)
        @decorator.Formats(2, 29)
        def test_it(self, device, dtype, npu_format):
            return device, dtype, npu_format

    assert len([name for name in vars(Suite) if name.startswith("test_it")]) == 4
    assert Suite().test_it_float16_29() == ("npu", torch.half, 29)
