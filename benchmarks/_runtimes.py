"""ONNX Runtime and OpenVINO as peers. Both run the same ONNX export, on as many threads as torch uses."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from foothill.runtime.paths import cache_dir

# Both report usage unless they are told not to, before they are imported. OpenVINO then falls back on a stub.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

Call = Callable[[], torch.Tensor]


def exported(name: str, model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Path:
    """The float32 model as an ONNX file, which is kept between runs."""
    path = cache_dir("benchmarks") / f"{name}.onnx"
    if not path.exists():
        torch.onnx.export(model, tuple(inputs), path, dynamo=True, verbose=False)
    return path


def onnx_runtime(path: Path, inputs: Sequence[torch.Tensor]) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def open_vino(path: Path, inputs: Sequence[torch.Tensor], dtype: torch.dtype) -> Call:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32",  # left alone, it picks bfloat16
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    feed = [tensor.numpy() for tensor in inputs]
    return lambda: torch.from_numpy(request.infer(feed, share_inputs=True, share_outputs=True)[0])
