"""The first call of a compiled model, in processor time, beside Dynamo's tracing alone and Inductor's first call.

Each figure comes from a process of its own, on one thread. `-k BERT` picks one model, and `-k foothill` leaves out
Inductor, which takes minutes.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import duration, print_table, selected

DOWNLOADS = True  # its packages
MODELS = ("DDPM UNet", "DiT-S/2", "BERT-base")
CONTENDERS = ("Dynamo alone", "foothill, cold", "foothill, warm", "Inductor, cold")


def _processor_time() -> float:
    return sum(os.times()[:4])  # with that of child processes, such as Inductor's C++ compiler


@torch.no_grad()
def _first_call(name: str, contender: str) -> float:
    """Beyond the time of a later call."""
    from mindiesd.compilation import MindieSDBackend

    from benchmarks import _zoo

    model, inputs = _zoo.MODELS[name]()
    device, backend = {"Dynamo": ("cpu", "eager"), "Inductor,": ("cpu", "inductor")}.get(
        contender.split()[0], ("npu", MindieSDBackend())
    )
    model, inputs = model.eval().to(device), [tensor.to(device) for tensor in inputs]
    start = _processor_time()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    compiled(*inputs)
    between = _processor_time()
    compiled(*inputs)
    return 2 * between - start - _processor_time()


def main() -> None:
    from foothill.runtime.glue import native
    from foothill.runtime.paths import cache_dir

    native()
    rows = [["model", *CONTENDERS]]
    for name in MODELS:
        wanted = [contender for contender in CONTENDERS if selected(f"{name} {contender}")]
        if not wanted:
            continue
        with tempfile.TemporaryDirectory() as folder:
            # The glue is built once for each installation, not for each model.
            shutil.copytree(cache_dir("glue"), Path(folder, "glue"))
            caches = {"FOOTHILL_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": str(Path(folder, "inductor"))}
            settings = os.environ | caches | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            rows.append([name])
            for contender in CONTENDERS:
                command = [sys.executable, "-m", __name__, name, contender]
                is_wanted = contender in (CONTENDERS[0], *wanted)
                rows[-1].append(duration(float(subprocess.check_output(command, env=settings))) if is_wanted else "-")
    print("\n## The first call, in processor time\n")
    print_table(rows)


if __name__ == "__main__":
    print(_first_call(*sys.argv[1:]))
