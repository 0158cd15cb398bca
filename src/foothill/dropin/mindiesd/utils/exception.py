"""MindIE-SD's exceptions. Each message starts with the error's code."""

from typing import Any


class _CodedError(Exception):
    heading: str

    def __init__(self, message: str) -> None:
        self.message = f"{self.heading} {message}"
        super().__init__(self.message)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy sent from a worker process must not get the heading twice.
        return type(self), (self.message.removeprefix(f"{self.heading} "),)


class ParametersInvalid(_CodedError):
    heading = "[MIE06E000001] Parameters invalid."


class ConfigError(_CodedError):
    heading = "[MIE06E000002] Config parameter err."


class TorchError(_CodedError):
    heading = "[MIE06E000003] Torch exec err."


class ModelInitError(_CodedError):
    heading = "[MIE06E000004] Model init err."


class ModelExecError(_CodedError):
    heading = "[MIE06E000005] Model exec err."
