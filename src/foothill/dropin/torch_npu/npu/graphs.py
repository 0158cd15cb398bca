"""Graph capture, under the card's names. `foothill.device.graphs` does the work."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch_npu.npu import streams
from torch_npu.npu.utils import current_device, synchronize

from foothill.device import graphs
from foothill.device.graphed import GraphedCall

# Every graph takes its temporaries from the caching allocator for the length of a replay. So all graphs share them, as
# those of one pool do on the card, and a pool is only a name.
Pool = tuple[int, int]
_pool_numbers = itertools.count(1)


def graph_pool_handle() -> Pool:
    return 0, next(_pool_numbers)


class NPUGraph:
    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self._graph = graphs.Graph()
        self._pool: Pool | None = None

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(
                f"capture_error_mode must be 'global', 'thread_local' or 'relaxed', not {capture_error_mode!r}"
            )
        self._graph.begin(self.auto_dispatch_capture)
        self._pool = pool or graph_pool_handle()

    def capture_end(self) -> None:
        self._graph.end()

    def replay(self) -> None:
        self._graph.replay()

    def reset(self) -> None:
        self._graph.reset()
        self._pool = None

    def pool(self) -> Pool:
        if self._pool is None:
            raise RuntimeError("pool() was called without a preceding successful capture")
        return self._pool

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        with streams.stream(_side_stream("update", self._graph.device)):
            self._graph.update(cpu_update_input)

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A replay draws from whichever generator the captured call named, so this only checks it."""
        if generator.device.type != "npu":
            raise RuntimeError(f"expected an npu generator, but got one for {generator.device}")


class graph:
    """Captures the block into `npu_graph`. A block that raises leaves the graph empty."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        self.npu_graph, self.pool, self.capture_error_mode = npu_graph, pool, capture_error_mode
        self.capture_stream = _side_stream("capture", current_device()) if stream is None else stream
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        self._block = self._capture()
        self._block.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._block.__exit__(*exception)

    @contextlib.contextmanager
    def _capture(self) -> Iterator[None]:
        synchronize()
        with streams.stream(self.capture_stream):
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
            try:
                yield
                self.npu_graph.capture_end()
            except BaseException:
                self.npu_graph.reset()
                raise


@functools.cache
def _side_stream(purpose: str, device: int) -> streams.Stream:
    return streams.Stream(device)


def graph_task_group_begin(stream: torch.Stream) -> None:
    graphs.begin_task_group(streams._state(stream))


def graph_task_group_end(stream: torch.Stream) -> graphs.TaskGroup:
    return graphs.end_task_group(streams._state(stream))


def graph_task_update_begin(stream: torch.Stream, handle: graphs.TaskGroup) -> None:
    graphs.begin_update(streams._state(stream), handle)


def graph_task_update_end(stream: torch.Stream) -> None:
    graphs.end_update(streams._state(stream))


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
) -> Any:
    """Graph the forward and backward passes of a callable, or of each in a tuple. Modules are changed in place."""
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables does not support the autocast cache: set cache_enabled=False")

    def capture(body: Callable[[], None]) -> Callable[[], None]:
        captured = NPUGraph()
        with graph(captured, pool):
            body()
        return captured.replay

    def graphed(function: Callable[..., Any], samples: tuple[Any, ...]) -> Callable[..., Any]:
        call = GraphedCall(function, samples, capture, num_warmup_iters, allow_unused_input)
        if not isinstance(function, torch.nn.Module):
            return call
        eager, training = function.forward, function.training
        function.forward = lambda *args: (call if function.training == training else eager)(*args)
        return function

    if isinstance(callables, tuple):
        return tuple(itertools.starmap(graphed, zip(callables, sample_args, strict=True)))
    return graphed(callables, sample_args)
