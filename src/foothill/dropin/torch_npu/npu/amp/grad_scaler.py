"""Loss scaling."""

from typing import Any

import torch

from foothill.runtime.interception import HiddenFrom, internal


class GradScaler(torch.amp.GradScaler):
    """With `dynamic=False` the scale stays as it is, and no step is skipped for an overflow."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and not backoff_factor < 1.0 < growth_factor:
            raise ValueError("the growth factor must be above 1.0, and the backoff factor below it")
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        with internal(HiddenFrom.RULES):  # torch inverts the scale in float64, which the card's class does not
            super().unscale_(optimizer)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        super().update(self._scale if new_scale is None and self._enabled and not self._dynamic else new_scale)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled:
            self._dynamic = state_dict["dynamic"]

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, torch.Tensor]:
        overflows = super()._unscale_grads_(*args, **kwargs)
        if not self._dynamic:
            return {device: flag.zero_() for device, flag in overflows.items()}
        # On the card, one optimizer's overflow also stops those that are unscaled after it.
        for state in self._per_optimizer_states.values():
            for earlier in state["found_inf_per_device"].values():
                for flag in overflows.values():
                    flag.add_(earlier.to(flag.device))
        return overflows
