"""The operators of `torch.ops.npu`, under the same names in `torch_npu`."""

import torch

from foothill.fused import OPERATORS

_NAMES = (key.partition(".")[0].split("::") for key in OPERATORS)
_EXPORTS = {name: getattr(getattr(torch.ops, space), name) for space, name in _NAMES if space != "foothill"}
globals().update(_EXPORTS)
__all__ = sorted(_EXPORTS)
