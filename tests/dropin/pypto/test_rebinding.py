"""The checks that read bytecode, which differs in each Python. Each block runs often enough to be specialised."""

import contextlib
import sys

import pytest
from pypto.language.rebinding import Watch

found = []
BODIES = []


def loop():
    watch = Watch(sys._getframe(1))
    yield 1
    found.extend((watch.carried() or ())[:1])


class when:
    def __enter__(self):
        self.watch = Watch(sys._getframe(1))

    def __exit__(self, *_):
        found.extend(["left"] if self.watch.is_left_early() else (self.watch.leaked() or ())[:1])


def finds(*expected):
    return lambda body: BODIES.append((body, list(expected)))


@finds("total")
def carried(x):
    total = 0
    for i in loop():
        total = total + i


@finds("x")
def carried_argument(x):
    for i in loop():
        y = i
        x += y


@finds("total")
def carried_through_a_comprehension(x):
    total = 1
    for _ in loop():
        total = sum([total * k for k in x * [2]])


@finds("x")
def carried_from_further_out(x):
    def inner():
        nonlocal x
        for _ in loop():
            x += 1

    inner()


@finds()
def names_that_are_only_reused(x):
    for i in loop():
        tile = [i]
    for i in loop():
        tile = [k + i for k in (1, 2)]
        tile = tile + tile
        with when():
            part = [tile]
        with when():
            part = [x]
            id(part)


@finds("x")
def leaked(x):
    with when():
        x = 5
    return x


@finds("left")
def continued(x):
    for i in loop():
        with when():
            continue
        id(i)


@finds("left")
def continued_from_two_blocks(x):
    for i in loop():
        with when(), when():
            if x:
                continue
        id(i)


@finds("left")
def broken(x):
    for i in range(3):
        with when():
            id(i)
            break


@finds("left")
def returned(x):
    with when():
        return x


@finds("left")
def returned_nothing(x):
    with when():
        return
    id(x)


@finds()
def blocks_that_run_to_their_end(x):
    with contextlib.ExitStack() as stack:
        stack.enter_context(when())
    for i in loop():
        with when():
            for k in range(2):
                if k:
                    break
                continue
        if x:
            with when(), when():
                id(i)
        else:
            id(x)
    while x < 3:
        x += 1
        with when():
            pass
    try:
        with when():
            id(x)
    finally:
        id(x)
    with when():
        if x:
            id(x)


@finds()
def block_before_a_return(x):
    if x:
        with when():
            id(x)
    return x


@pytest.mark.parametrize(("body", "expected"), BODIES, ids=[body.__name__ for body, _ in BODIES])
def test_what_a_block_cannot_carry_is_found(body, expected):
    for _ in range(20):
        found.clear()
        body(1)
        assert found == expected
