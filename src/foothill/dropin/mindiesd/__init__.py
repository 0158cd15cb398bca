"""MindIE-SD's layers, caches and quantisation for diffusion models, on foothill's kernels."""

import torch_npu  # noqa: F401
