"""Lets Python see, or take over, every call that does work on the device. It costs nothing while nobody listens."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from foothill.runtime.glue import native
from foothill.runtime.internals import OpOverload
from foothill.runtime.tape import Tape

# Called with an operator or a tape, and the call's `args` and `kwargs`, on whichever thread makes the call. It returns
# NotImplemented to let the call go on, and anything else is the call's result. It sees no views, nothing twice, and
# none of its own calls. An operator that torch builds from others may arrive in pieces.
# A tape's `kwargs` are its "device", and the devices of its "outputs" or None.
Interceptor = Callable[[OpOverload | Tape, Sequence[Any], dict[str, Any]], Any]
_interceptors: list[Interceptor] = []


class HiddenFrom(enum.IntFlag):
    RULES = 1
    INTERCEPTION = 2
    ALL = 3


_BY_VALUE = tuple(map(HiddenFrom, range(HiddenFrom.ALL + 1)))  # making a flag takes a microsecond


def add_interceptor(interceptor: Interceptor) -> None:
    _interceptors.append(interceptor)
    native().intercept(True)


def remove_interceptor(interceptor: Interceptor) -> None:
    _interceptors.remove(interceptor)
    native().intercept(bool(_interceptors))


@contextlib.contextmanager
def internal(hidden: HiddenFrom = HiddenFrom.ALL) -> Iterator[HiddenFrom]:
    """Marks this thread's calls inside the block as foothill's own. Yields what they were hidden from before."""
    exchange = native().exchange_hidden
    previous = exchange(hidden)
    exchange(previous | int(hidden))
    try:
        yield _BY_VALUE[previous]
    finally:
        exchange(previous)


def offer(call: OpOverload | Tape, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Shows a tape's call to the interceptors, unless it is hidden from them."""
    if not _interceptors:
        return NotImplemented
    with internal() as hidden:
        return NotImplemented if HiddenFrom.INTERCEPTION in hidden else ask_interceptors(call, args, kwargs)


def ask_interceptors(call: OpOverload | Tape, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for interceptor in tuple(_interceptors):
        result = interceptor(call, args, kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented
