"""Huawei Ascend's PyTorch stack, with no Ascend card."""

# Every start of Python imports this module, so it imports nothing that is not loaded already.
from foothill.activation import is_active

__all__ = ["is_active"]
