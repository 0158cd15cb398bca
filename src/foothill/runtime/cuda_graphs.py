"""Capturing work in a CUDA graph."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from foothill.runtime.garbage import collector_paused
from foothill.runtime.locks import fork_safe_lock

_lock = fork_safe_lock()
_graphs: defaultdict[torch.device, weakref.WeakSet[Any]] = defaultdict(weakref.WeakSet)


def capture(work: Callable[[], Any], gpu: torch.device) -> Callable[[], None]:
    """A function that repeats on the current stream what `work` launches. Nothing runs until that is called.

    `work` must have run before on this thread, since libraries cannot set themselves up during a capture. It must keep
    nothing that it allocates: a GPU's graphs share one pool of temporaries, and so must replay on one stream.
    """
    with _lock, torch.cuda.device(gpu), torch.cuda.stream(_capture_stream(gpu)):
        graph = torch.cuda.CUDAGraph()
        sharer = next(iter(_graphs[gpu]), None)  # a pool cannot be named again once its last graph is gone
        with collector_paused():  # freeing another graph would spoil the capture
            graph.capture_begin(pool=sharer.pool() if sharer else None, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        _graphs[gpu].add(graph)
    return graph.replay


@functools.cache
def _capture_stream(gpu: torch.device) -> Any:
    return torch.cuda.Stream(gpu)
