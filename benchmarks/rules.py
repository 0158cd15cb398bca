"""What the card's rules cost: a model step with them and without, and the memory that race tracking holds."""

import statistics
import sys
import time

import torch
import torch_npu  # noqa: F401

from benchmarks.harness import Case, check, duration, print_table, selected, settings
from foothill.runtime import interception

OPERATIONS = 1_000_000


def _cases():
    torch.manual_seed(0)
    for name, width, tokens in (("tiny", 64, 8), ("small", 384, 256)):
        layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to("npu")
        x = torch.randn(1, tokens, width, device="npu")

        def forward(model=model, x=x):
            with torch.no_grad():
                return model(x)

        def train(model=model, x=x):
            return torch.autograd.grad(model(x).square().mean(), model.layers[0].linear1.weight)

        for step in (forward, train):
            yield Case(f"{name} encoder, {step.__name__}", {"rules on": step, "rules off": _hidden(step)})


def _hidden(step):
    """foothill's own calls skip every check, and leave no stamp."""

    def run():
        with interception.internal():
            return step()

    return run


def _tracking_memory():
    x, side, main = torch.ones(64, device="npu"), torch.npu.Stream(), torch.npu.current_stream()
    blocks = []
    for _ in range(10):
        for _ in range(OPERATIONS // 10 // 100):
            side.wait_stream(main)
            with torch.npu.stream(side):
                for _ in range(50):
                    y = x * 2
            main.wait_stream(side)
            for _ in range(50):
                x = y * 0.5
        blocks.append(sys.getallocatedblocks())
    print(f"\nPython's allocated blocks after each tenth of {OPERATIONS:,} calls on two streams: {blocks}")


def _compare_in_pairs(title, seconds):
    """The difference is smaller than the machine's drift, so each step is set against the one next to it."""
    rows = [["case", "rules on", "over rules off"]]
    for case in _cases() if selected(title) else ():
        check(case)
        order, times = list(case.contenders), {name: [] for name in case.contenders}
        end = time.perf_counter() + (0 if settings.check_only else seconds)
        while not times["rules on"] or time.perf_counter() < end:
            for name in order:
                start = time.perf_counter()
                case.contenders[name]()
                times[name].append(time.perf_counter() - start)
            order.reverse()
        ratio = statistics.median(on / off for on, off in zip(*times.values(), strict=True))
        rows.append([case.name, duration(statistics.median(times["rules on"])), f"{ratio:.3f}×"])
    if rows[1:]:
        print(f"\n## {title} ({torch.get_num_threads()} threads)\n")
        print_table(rows)


def main():
    _compare_in_pairs("Card rules, steps on one stream", 2)
    with torch.npu.stream(torch.npu.Stream()):
        _compare_in_pairs("Card rules, steps on a second stream", 0.5)
    torch.npu.synchronize()
    if selected("tracking memory") and not settings.check_only:
        _tracking_memory()
