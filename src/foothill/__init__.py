"""Huawei Ascend's PyTorch stack, with no Ascend card.

PYTEST_DONT_REWRITE: this package is imported as Python starts, and pytest would otherwise warn of that in every run.
"""

# Every start of Python imports this module, so it imports nothing that is not loaded already.
from foothill.activation import is_active

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import AbstractContextManager

__all__ = ["ignore", "is_active"]


def ignore(*rules: str) -> "AbstractContextManager[None]":
    """Switches the named card rules off for this thread, inside a `with` block."""
    from foothill.card import faults

    return faults.ignore(*rules)
