"""Two CUDA devices for a torch that has none. Import this before torch_npu, and the CUDA backing runs on the CPU.

It shows that foothill keeps the host out of device memory, labels every tensor rightly and replays graphs at the right
addresses. It says nothing about how real kernels, streams or captures behave.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch

os.environ.update(FOOTHILL_BACKING="cuda", TRITON_INTERPRET="1")

import foothill.kernel.triton.compiler  # noqa: F401 (it defines the launch of a kernel)
from foothill.runtime.paths import cache_dir

aten = torch.ops.aten
SOURCE = Path(__file__).with_suffix(".cpp")
REARRANGE = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to")
NOT_ON_CUDA = ("_for_cpu", "histogram", "_add_relu", "mkldnn", "lanczos")
CHOSEN_BY_DEVICE = ("copy_", "convolution", "convolution_backward")  # composites, which would look for cuDNN


def _build():
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:24]
    library = cache_dir("glue") / f"{digest}.mock.so"
    if not library.exists():
        part = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-DNDEBUG", "-shared", "-fPIC", "-isystem", home / "include", "-L", home / "lib"]
        subprocess.run(["c++", *flags, SOURCE, "-o", part, "-lc10", "-ltorch_cpu"], check=True)
        part.replace(library)
    return ctypes.PyDLL(str(library))


class Graph:
    """As much of `torch.cuda.CUDAGraph` as foothill uses."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert _streams, "CUDA graphs must be captured on a non-default stream"
        self._number = mock.mock_begin_capture()

    def capture_end(self):
        mock.mock_end_capture()

    def pool(self):
        return (0, 1)

    def replay(self):
        if error := mock.mock_replay(self._number):
            raise RuntimeError(error.decode())


@contextlib.contextmanager
def _stream(stream):
    _streams.append(stream)
    yield
    _streams.pop()


def _check_aligned(*tensors):
    for x in tensors:
        assert x.stride(-1) == 1 and not any(s % 8 for s, n in zip(x.stride()[:-1], x.shape, strict=False) if n > 1)


def _scores(query, key, bias, is_causal, scale, skipped):
    """A causal mask lets query i see the keys up to i + `skipped`."""
    _check_aligned(query, key, *([] if bias is None else [bias]))
    assert query.shape[-1] % 8 == 0 and (bias is None or (bias.dtype, bias.ndim) == (query.dtype, 4))
    scores = query.float() @ _grouped(key, query).mT * scale + (0 if bias is None else bias)
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).triu(1 + skipped)
    return scores.masked_fill(hidden, -torch.inf) if is_causal else scores


def _grouped(x, query):
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def _forward(scores, query, value):
    out = aten._safe_softmax(scores, -1) @ _grouped(value, query)
    return out.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2), scores.logsumexp(-1).nan_to_num(neginf=0)


def _backward(scores, upstream, query, key, value, out, sums, scale):
    assert out.transpose(1, 2).is_contiguous() and sums.is_contiguous()
    weights, upstream = (scores - sums[..., : query.shape[2], None]).exp(), upstream.float()
    slopes = weights * (upstream @ _grouped(value, query).mT - (upstream * out).sum(-1, keepdim=True)) * scale
    shared = [x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (slopes.mT @ query.float(), weights.mT @ upstream)]
    return tuple(x.to(query.dtype) for x in (slopes @ _grouped(key, query), *shared))


def _flash(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    assert query.dtype != torch.float32
    scores = _scores(query, key, None, is_causal, scale, key.shape[2] - query.shape[2])
    unused = [query.new_empty(0) for _ in range(3)]
    return *_forward(scores, query, value), None, None, query.shape[2], key.shape[2], *unused


def _flash_backward(upstream, query, key, value, out, sums, _q, _k, rows, keys, dropout_p, is_causal, *seeds, scale):
    return _backward(
        _scores(query, key, None, is_causal, scale, keys - rows), upstream, query, key, value, out, sums, scale
    )


def _efficient(query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    assert query.shape[1] == key.shape[1]
    out, sums = _forward(_scores(query, key, bias, is_causal, scale, 0), query, value)
    padded = torch.nn.functional.pad(sums, (0, -sums.shape[2] % 32), value=torch.inf)
    return out, padded, torch.empty((), dtype=torch.int64), torch.empty((), dtype=torch.int64)


def _efficient_backward(
    upstream, query, key, value, bias, out, sums, seed, offset, p, wanted, is_causal=False, *, scale
):
    assert query.shape[1] == key.shape[1] and sums.shape[2] % 32 == 0
    return *_backward(
        _scores(query, key, bias, is_causal, scale, 0), upstream, query, key, value, out, sums, scale
    ), None


def _install():
    assert "torch_npu" not in sys.modules and not torch.cuda.is_available()
    mock.mock_install()
    with_cpu_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [name for name in with_cpu_kernel if name.startswith("aten::") or name == "foothill::launch_triton"]
    for name in {*names, *(f"aten::{name}" for name in CHOSEN_BY_DEVICE)}:
        packet, _, overload = name.partition(".")
        if not any(part in name for part in NOT_ON_CUDA):
            mock.mock_register(packet.encode(), overload.encode(), packet.removeprefix("aten::") in REARRANGE)
    for kind, forward, backward in (("flash", _flash, _flash_backward), ("efficient", _efficient, _efficient_backward)):
        _library.impl(f"_scaled_dot_product_{kind}_attention", forward, "CUDA")
        _library.impl(f"_scaled_dot_product_{kind}_attention_backward", backward, "CUDA")
    vars(torch.cuda).update(_lazy_init=lambda: None, device_count=lambda: 2, CUDAGraph=Graph, Stream=str)
    vars(torch.cuda).update(stream=_stream, device=contextlib.nullcontext)


mock = _build()
mock.mock_replay.restype = ctypes.c_char_p
_streams = []
_library = torch.library.Library("aten", "IMPL")
_install()
