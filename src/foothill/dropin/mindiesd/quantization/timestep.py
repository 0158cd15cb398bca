"""The denoising step, by which `W8A8_TIMESTEP` layers choose between static and dynamic quantisation."""

from contextvars import ContextVar

from mindiesd._checks import check_type
from mindiesd.utils.exception import ParametersInvalid

_step: ContextVar[int | None] = ContextVar("timestep", default=None)
_last_step: ContextVar[int | None] = ContextVar("last timestep", default=None)


class TimestepPolicyConfig:
    """Which steps use calibrated ("static") scales for activations. The others are "dynamic"."""

    def __init__(self) -> None:
        self._strategies: dict[int | None, str] = {}

    def register(self, step_range: int | list[int] | range, strategy: str) -> None:
        if not isinstance(strategy, str):
            raise TypeError(f"strategy must be a str, but got {type(strategy).__name__}")
        if strategy not in ("static", "dynamic"):
            raise ValueError(f"strategy must be 'static' or 'dynamic', but got {strategy!r}")
        steps = [step_range] if isinstance(step_range, int) else step_range
        if not isinstance(steps, list | range) or not all(isinstance(step, int) for step in steps):
            raise TypeError(f"step_range must be an int, a list of ints or a range, but got {step_range!r}")
        self._strategies.update(dict.fromkeys(steps, strategy))

    def get_strategy(self, step: int | None) -> str:
        _check_step("step", step)
        return self._strategies.get(step, "dynamic")


class TimestepManager:
    """The current step of this thread or task."""

    @staticmethod
    def set_timestep_idx(cur_timestep: int | None) -> None:
        _check_step("cur_timestep", cur_timestep)
        last = _last_step.get()
        if cur_timestep is not None and last is not None and cur_timestep > last:
            raise ParametersInvalid(f"cur_timestep is {cur_timestep}, but the quantised weights allow at most {last}.")
        _step.set(cur_timestep)

    @staticmethod
    def get_timestep_idx() -> int | None:
        return _step.get()

    @staticmethod
    def set_timestep_idx_max(t_idx: int | None) -> None:
        _check_step("t_idx", t_idx)
        _last_step.set(t_idx)

    @staticmethod
    def get_timestep_idx_max() -> int | None:
        return _last_step.get()


def _check_step(name: str, step: int | None) -> None:
    if step is not None:
        check_type(name, step, int)
