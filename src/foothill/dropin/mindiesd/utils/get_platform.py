"""The families of chips that MindIE-SD tells apart."""

import enum

from foothill.card import chips


class NPUDevice(enum.Enum):
    UNDEFINED = enum.auto()
    A2 = enum.auto()
    A5 = enum.auto()
    Duo = enum.auto()


_FAMILIES = {"a2": NPUDevice.A2, "a3": NPUDevice.A2, "950": NPUDevice.A5, "310p": NPUDevice.Duo}


def get_npu_device() -> NPUDevice:
    return _FAMILIES.get(chips.current().key, NPUDevice.UNDEFINED)
