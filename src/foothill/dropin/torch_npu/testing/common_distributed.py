"""Conditions for tests that need several devices."""

from collections.abc import Callable

import torch_npu
from torch_npu.testing.common_utils import _skip_when_run, _Test


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[_Test], _Test]:
    def objection() -> str | None:
        if torch_npu.npu.device_count() >= npu_number_needed:
            return None
        return f"needs {npu_number_needed} devices: set FOOTHILL_DEVICES={npu_number_needed}"

    return lambda test: _skip_when_run(test, objection)
