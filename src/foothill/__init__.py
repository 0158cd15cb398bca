"""Huawei Ascend's PyTorch stack, with no Ascend card."""
