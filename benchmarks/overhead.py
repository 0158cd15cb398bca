"""What a small eager call costs on the device, beyond what it costs on the CPU."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torch_npu

from benchmarks.harness import Case, check, measure, print_table, settings

CALLS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor | float]] = {
    "x + y": lambda x, y: x + y,
    "x * 2": lambda x, y: x * 2,
    "x.relu_()": lambda x, y: x.relu_(),
    "x.sum(1)": lambda x, y: x.sum(1),
    "x @ y": lambda x, y: x @ y,
    "cat([x, y])": lambda x, y: torch.cat([x, y]),
    "x.softmax(1)": lambda x, y: x.softmax(1),
    "layer_norm(x)": lambda x, y: F.layer_norm(x, (8,)),
    "x.view(-1)": lambda x, y: x.view(-1),
    "x[1]": lambda x, y: x[1],
    "zeros_like(x)": lambda x, y: torch.zeros_like(x),
    "x.half()": lambda x, y: x.half(),
    "x.clone()": lambda x, y: x.clone(),
    "x.t().contiguous()": lambda x, y: x.t().contiguous(),
}


def main() -> None:
    print("\n## Cost of a call on 8×8 tensors\n")
    host = torch.rand(8, 8), torch.rand(8, 8)
    device = tuple(tensor.npu() for tensor in host)
    cases = [
        Case(name, {"npu": functools.partial(call, *device), "CPU": functools.partial(call, *host)})
        for name, call in CALLS.items()
    ]
    fused = functools.partial(torch_npu.npu_fast_gelu, device[0])
    cases.append(Case("npu_fast_gelu(x)", {"npu": fused, "CPU": lambda: host[0] * (1.702 * host[0]).sigmoid()}))
    rows = [["call", "npu", "CPU", "difference"]]
    for case in cases:
        check(case)
        if not settings.check_only and settings.only in case.name:
            ours, theirs = measure(case.contenders, settings.seconds or 0.1).values()
            rows.append([case.name, *(f"{seconds * 1e6:.2f} µs" for seconds in (ours, theirs, ours - theirs))])
    print_table(rows)
