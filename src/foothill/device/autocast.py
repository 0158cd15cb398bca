"""Which operators `torch.autocast("npu")` casts, and to what."""

import re

from foothill.runtime.build import TORCH
from foothill.runtime.glue import native

# torch keeps its lists for accelerators in these macros. They are in the order of AutocastKernel::Policy.
_LISTS = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")
_ALSO_FLOAT32 = ("aten::norm.Scalar", "aten::norm.ScalarOpt_dim")


def install() -> None:
    header = (TORCH / "include/ATen/autocast_mode.h").read_text()
    for policy, macro in enumerate(_LISTS):
        body = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
        for packet, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", body):
            native().register_autocast(f"aten::{packet}.{overload}".rstrip("."), policy)
    for name in _ALSO_FLOAT32:
        native().register_autocast(name, _LISTS.index("FP32"))
