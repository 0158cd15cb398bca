"""The npu device."""
