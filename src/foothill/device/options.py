"""The switches that a program sets through `torch.npu.set_option`, `set_compile_mode` and `config`."""

from collections.abc import Callable, Mapping

from foothill.card import chips

# Called after a switch has changed, by whatever holds decisions that depend on one.
on_change: list[Callable[[], None]] = []
_values: dict[str, str] = {}


def update(values: Mapping[str, str]) -> None:
    if not values.items() <= _values.items():
        _values.update(values)
        for listener in on_change:
            listener()


def get(name: str) -> str | None:
    """The value that the program set, if it set one."""
    return _values.get(name)


def enabled(name: str, default: bool) -> bool:
    return _values[name] == "enable" if name in _values else default


def jit_compile() -> bool:
    return enabled("jitCompile", chips.current().jit_compile)


def allow_internal_format() -> bool:
    return enabled("ALLOW_INTERNAL_FORMAT", chips.current().allow_internal_format)


def internal_format_refused() -> bool:
    """Whether the program itself turned internal formats off, whatever the chip's default is."""
    return not enabled("ALLOW_INTERNAL_FORMAT", True)
