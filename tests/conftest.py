import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--opcheck", action="store_true", help="put the operator calls in tests/fused through torch's opcheck"
    )


class _Events:
    """Iterating or searching it ends the recording."""

    def __init__(self, profile):
        self._profile, self._names = profile, None

    def __iter__(self):
        if self._names is None:
            self._profile.__exit__(None, None, None)
            self._names = [event.name for event in self._profile.function_events]
        return iter(self._names)


@pytest.fixture
def kernels_run():
    """The names of the kernels and operators that the test has run, for it to check at its end."""
    events = _Events(torch.autograd.profiler.profile().__enter__())
    yield events
    iter(events)
