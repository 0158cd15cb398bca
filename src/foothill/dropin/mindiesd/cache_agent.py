"""Reuse of a transformer's results from one denoising step in the next ones."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from mindiesd.utils.exception import ConfigError, ModelExecError, ParametersInvalid
from torch import Tensor

from foothill.runtime.internals import disable_dynamo, tree_map_only

_NO_END = 10000
_STREAMS = ("hidden_states", "encoder_hidden_states")


@dataclass
class CacheConfig:
    """Every `step_interval`-th step from `step_start` computes, and the steps between reuse it, up to `step_end`."""

    method: str
    blocks_count: int
    steps_count: int
    step_start: int = 0
    step_interval: int = 1
    step_end: int = _NO_END
    block_start: int = 0
    block_end: int = _NO_END


class CacheAgent:
    """Runs or skips the blocks of a model. It counts its calls, so call it once for each block of each step."""

    def __init__(self, config: CacheConfig) -> None:
        _check(config)
        self._config = config = replace(config, block_end=min(config.block_end, config.blocks_count))
        self._cache = _METHODS[config.method](config)
        self._calls = 0
        enabled = (
            config.step_interval > 1
            and config.step_start < min(config.step_end, config.steps_count)
            and config.block_start < config.block_end
        )
        if not enabled:  # then a model can be compiled whole
            self.apply = self._call  # type: ignore[method-assign]

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _check_callable(function)
        inputs = self._cache.take_inputs(kwargs, required=False)
        return function(*inputs, *args, **kwargs)

    # Dynamo compiles `function`, but not the counting, which would make it compile again at every call.
    @disable_dynamo(recursive=False)
    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _check_callable(function)
        action, args, result = self._before(args, kwargs)
        if action != "reuse":
            result = function(*args, **kwargs)
        self._after(action, result)
        return result

    @disable_dynamo
    def _before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, tuple[Any, ...], Any]:
        """What to do with this call, the function's positional arguments, and the result if it is reused."""
        inputs = self._cache.take_inputs(kwargs, required=True)
        step, block = divmod(self._calls, self._config.blocks_count)
        action = self._action(step) if self._cache.covers(block) else "compute"
        if action == "store":
            self._cache.enter(block, inputs)
        return action, (*inputs, *args), self._cache.reuse(block, inputs) if action == "reuse" else None

    @disable_dynamo
    def _after(self, action: str, result: Any) -> None:
        config = self._config
        if action == "store":
            self._cache.store(self._calls % config.blocks_count, result)
        self._calls += 1
        if self._calls == config.blocks_count * config.steps_count:
            self._calls = 0
            self._cache = _METHODS[config.method](config)

    def _action(self, step: int) -> str:
        config = self._config
        if not config.step_start <= step <= config.step_end:
            return "compute"
        if (step - config.step_start) % config.step_interval:
            return "reuse"
        return "store" if step < config.step_end else "compute"


def _check_callable(function: Any) -> None:
    if not callable(function):
        raise ParametersInvalid("Input function must be callable.")


def _snapshot(value: Any) -> Any:
    """A copy, since models go on to change their activations in place."""
    return tree_map_only(Tensor, Tensor.clone, value)


class _AttentionCache:
    """Keeps the result of every block."""

    def __init__(self, config: CacheConfig) -> None:
        self._results: dict[int, Any] = {}

    def take_inputs(self, kwargs: dict[str, Any], required: bool) -> list[Any]:
        return []

    def covers(self, block: int) -> bool:
        return True

    def enter(self, block: int, inputs: list[Any]) -> None:
        self._results.pop(block, None)  # frees it before its successor is computed

    def store(self, block: int, result: Any) -> None:
        self._results[block] = _snapshot(result)

    def reuse(self, block: int, inputs: list[Any]) -> Any:
        return _snapshot(self._results[block])


class _BlockCache:
    """Keeps what a run of blocks adds to the hidden states."""

    def __init__(self, config: CacheConfig) -> None:
        self._blocks = range(config.block_start, config.block_end)
        self._entering: list[Any] = []
        self._differences: list[Any] = []
        self._container: type | None = None  # of the blocks' outputs, if they come in one

    def take_inputs(self, kwargs: dict[str, Any], required: bool) -> list[Any]:
        if "hidden_states" not in kwargs:
            if required:
                raise ParametersInvalid("[DiTBlockCache]: Cannot find 'hidden_states' in kwargs.")
            return []
        if required and kwargs["hidden_states"] is None:
            raise ParametersInvalid("[DiTBlockCache]: Input 'hidden_states' is None.")
        return [kwargs.pop(name) for name in _STREAMS if name in kwargs]

    def covers(self, block: int) -> bool:
        return block in self._blocks

    def enter(self, block: int, inputs: list[Any]) -> None:
        if block == self._blocks[0]:
            self._entering = _snapshot(inputs)

    def store(self, block: int, result: Any) -> None:
        container = list if isinstance(result, list) else tuple if isinstance(result, tuple) else None
        outputs = list(result) if container else [result]
        if len(outputs) not in (1, 2):
            raise ModelExecError(
                f"[DiTBlockCache] The output count of cache function must be 1 or 2, but got {len(outputs)}."
            )
        if any(output is None for output in outputs):
            raise ModelExecError("[DiTBlockCache] The output of cache function is None.")
        pairs = self._pair_with(self._entering, outputs)
        if block == self._blocks[-1]:
            self._differences = [output - entering for entering, output in pairs]
            self._container = container
            self._entering = []

    def reuse(self, block: int, inputs: list[Any]) -> Any:
        pairs = self._pair_with(inputs, self._differences)
        outputs = [stream + difference if block == self._blocks[0] else stream for stream, difference in pairs]
        return self._container(outputs) if self._container else outputs[0]

    @staticmethod
    def _pair_with(inputs: list[Any], outputs: list[Any]) -> list[tuple[Any, Any]]:
        if len(outputs) == 2 and (len(inputs) < 2 or inputs[1] is None):
            raise ParametersInvalid("[DiTBlockCache] 'encoder_hidden_states' is required for a block with two outputs.")
        pairs = list(zip(inputs, outputs, strict=False))
        for name, (stream, output) in zip(_STREAMS, pairs, strict=False):
            if isinstance(stream, Tensor) and isinstance(output, Tensor) and stream.shape != output.shape:
                raise ModelExecError(
                    f"[DiTBlockCache] {name} has shape {list(stream.shape)}, but the cached blocks gave "
                    f"{list(output.shape)}. They must return {' and then '.join(_STREAMS)}, with the shapes "
                    "that came in, and each sequence of steps needs its own agent."
                )
        return pairs


_METHODS: dict[str, Callable[[CacheConfig], _AttentionCache | _BlockCache]] = {
    "attention_cache": _AttentionCache,
    "dit_block_cache": _BlockCache,
}


def _check(config: CacheConfig) -> None:
    if config.method not in _METHODS:
        raise ConfigError(f"Method {config.method!r} is not supported. The methods are {' and '.join(_METHODS)}.")
    values = {field.name: getattr(config, field.name) for field in fields(CacheConfig) if field.name != "method"}
    for name, value in values.items():
        if not isinstance(value, numbers.Integral):
            raise ConfigError(f"The '{name}' in config must be an integer, but got {value!r}.")
    for name in ("blocks_count", "steps_count", "step_interval"):
        if values[name] <= 0:
            raise ConfigError(f"The '{name}' in config must > 0, but got {values[name]}.")
    for start, end in (("step_start", "step_end"), ("block_start", "block_end")):
        if values[start] < 0:
            raise ConfigError(f"The '{start}' in config must >= 0, but got {values[start]}.")
        if values[end] < values[start]:
            raise ConfigError(f"The '{end}' must >= '{start}', but got {values[end]} and {values[start]}.")
    if config.method == "dit_block_cache" and config.blocks_count < config.block_end != _NO_END:
        raise ConfigError(
            f"The 'block_end' must <= 'blocks_count', but got {config.block_end} and {config.blocks_count}."
        )
