"""The backend's class, under the name that programs import it by."""

from foothill.device.hccl.backend import ProcessGroupHCCL

__all__ = ["ProcessGroupHCCL"]
