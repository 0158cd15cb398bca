"""Each device's default generator. Its state is 16 bytes: a seed and an offset."""

from collections.abc import Callable, Iterable

import torch
from torch_npu.npu.streams import _state, current_stream
from torch_npu.npu.utils import Device, _existing_index

from foothill.device import core
from foothill.runtime.glue import native


def _generator(device: Device) -> torch.Generator:
    return native().default_generator(_existing_index(device))


def _generators() -> list[torch.Generator]:
    """Also those of devices that a later ASCEND_RT_VISIBLE_DEVICES may bring."""
    return [native().default_generator(index) for index in range(core.MAX_DEVICES)] if core.is_active() else []


def _in_replays(device: Device, action: Callable[[], object]) -> bool:
    """If the device's work is being put aside, put `action` aside with it."""
    stream = _state(current_stream(device))
    if stream.queue is None:
        return False
    from foothill.device.queues import launch

    launch(stream, [action])
    return True


def _refuse_reseeding_in_capture(device: Device, seed: int) -> None:
    if _state(current_stream(device)).is_capturing and seed != _generator(device).initial_seed():
        raise RuntimeError(
            "NPUGeneratorImpl::set_current_seed can be called during stream capture only if new seed is the same as "
            "the original seed."
        )


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    generator = _generator(device)
    state = generator.get_state()
    # So that a captured checkpoint recomputes with the numbers that each replay draws.
    _in_replays(device, lambda: state.copy_(generator.get_state()))
    return state


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    generator, state = _generator(device), new_state.cpu()
    _refuse_reseeding_in_capture(device, generator.clone_state().set_state(state).initial_seed())
    if not _in_replays(device, lambda: generator.set_state(state)):
        generator.set_state(state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(core.device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    if core.device_count():
        _refuse_reseeding_in_capture(None, int(seed))
        _generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    if core.is_initialized():
        _refuse_reseeding_in_capture(None, int(seed))
    for generator in _generators():
        generator.manual_seed(int(seed))


def seed() -> None:
    _generator(None).seed()


def seed_all() -> None:
    manual_seed_all(_generator(None).seed())


def initial_seed() -> int:
    return _generator(None).initial_seed()
