"""One class for each kind of mistake. Each error points at the user's line."""

import linecache
import os

from foothill.kernel import ir, tracing

FRONT_END = (os.path.dirname(__file__) + os.sep,)


def user_line() -> ir.Source | None:
    """While a kernel is traced, the line that its next node would be credited to."""
    trace = tracing.active()
    return trace.position() if trace else tracing.caller(FRONT_END)


def quoted(source: ir.Source | None) -> str:
    """The text of a line, indented on a line of its own, or nothing if it cannot be read."""
    text = linecache.getline(*source).strip() if source else ""
    return f"\n    {text}" if text else ""


class PyptoError(ir.KernelError):
    def __init__(self, message: str, source: ir.Source | None = None) -> None:
        source = source or user_line()
        super().__init__(message + quoted(source), source)
        self.message = message

    def __reduce__(self) -> tuple[type, tuple[str, ir.Source | None]]:
        return type(self), (self.message, self.source)


class ShapeError(PyptoError, ValueError):
    """Shapes do not agree, or are not what an operation takes."""


class DTypeError(PyptoError, TypeError):
    """Types do not agree, or are not what an operation takes."""


class OutOfBoundsError(PyptoError, IndexError):
    """A view, a write or a gather reaches outside its tensor."""


class UnwrittenError(PyptoError):
    """Elements are read before anything wrote them."""


class NotConcreteError(PyptoError, ValueError):
    """Python needs a value that exists only when the kernel runs."""


class ScopeError(PyptoError):
    """A value is used outside the loop, condition or kernel that made it."""


class TileShapeWarning(UserWarning):
    """The tile shapes are of a kind that is reported to fail on the card."""
