"""Loads the quantised weights that msmodelslim exports into a float model."""

from mindiesd.quantization.quantize import quantize
from mindiesd.quantization.timestep import TimestepManager, TimestepPolicyConfig

__all__ = ["TimestepManager", "TimestepPolicyConfig", "quantize"]
