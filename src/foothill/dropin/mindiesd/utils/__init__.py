"""MindIE-SD's exceptions and logger."""

from mindiesd.utils.exception import ConfigError, ModelExecError, ModelInitError, ParametersInvalid, TorchError
from mindiesd.utils.logs import logger
from torch_npu.npu import is_available as is_npu_available

__all__ = [
    "ConfigError",
    "ModelExecError",
    "ModelInitError",
    "ParametersInvalid",
    "TorchError",
    "is_npu_available",
    "logger",
]
