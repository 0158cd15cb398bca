"""The operators of `torch.ops.npu` and `torch.ops.atb`, and the dtype codes, under their names in `torch_npu`."""

import torch

from foothill.fused import OPERATORS
from foothill.fused.dtypes import CARD_CODES

_NAMES = (key.partition(".")[0].split("::") for key in OPERATORS)
_EXPORTS = {name: getattr(getattr(torch.ops, space), name) for space, name in _NAMES if space in ("npu", "atb")}
_EXPORTS |= {name: code for name, code in CARD_CODES.items() if name != "bool"}  # that one would hide the builtin
globals().update(_EXPORTS)
__all__ = sorted(_EXPORTS)
