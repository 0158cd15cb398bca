"""The card's fused operators, each written once as a torch composition. Importing this defines `torch.ops.npu`."""

from foothill.fused import (  # noqa: F401
    activations,
    attention,
    boxes,
    caches,
    collective,
    dual_level,
    expert_parallel,
    grouped,
    logits,
    matmul,
    mla,
    moe,
    norms,
    plain,
    quantise,
    rotary,
    steps,
    vocabulary,
)
from foothill.fused.define import OPERATORS, fused_op

__all__ = ["OPERATORS", "fused_op"]
