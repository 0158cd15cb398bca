"""Odds and ends of torch_npu."""

from torch_npu.npu.utils import get_cann_version

__all__ = ["get_cann_version"]
