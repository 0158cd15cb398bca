"""What the card's rules cost: a model step with them and without, and the memory that race tracking holds."""

import copy
import mmap
import statistics
import time
from pathlib import Path

import torch
import torch_npu  # noqa: F401
from mindiesd.offload import enable_offload

from benchmarks.harness import Case, check, duration, print_table, selected, settings
from foothill.runtime import interception

OPERATIONS = 1_000_000


def _models():
    torch.manual_seed(0)
    for name, width, tokens in (("tiny", 64, 8), ("small", 384, 256)):
        layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to("npu")
        yield name, model, torch.randn(1, tokens, width, device="npu")


def _steps():
    for name, model, x in _models():

        def forward(model=model, x=x):
            with torch.no_grad():
                return model(x)

        def train(model=model, x=x):
            return torch.autograd.grad(model(x).square().mean(), model.layers[0].linear1.weight)

        for step in (forward, train):
            yield _case(name, step)


def _steps_with_copies():
    for name, model, x in _models():
        for pattern in (_pinned_loader, _prefetch_stream, _offload):
            yield _case(name, torch.no_grad()(pattern(model, x)))


def _batches(x):
    loader = torch.utils.data.DataLoader([x[0].cpu()] * 100, pin_memory=True)
    while True:
        yield from loader


def _pinned_loader(model, x):
    batches = _batches(x)

    def pinned_loader():
        return model(next(batches).to("npu", non_blocking=True)).sum().item()

    return pinned_loader


def _prefetch_stream(model, x):
    batches, side, main, ahead = _batches(x), torch.npu.Stream(), torch.npu.current_stream(), [x]

    def prefetch_stream():
        main.wait_stream(side)
        batch = ahead.pop()
        batch.record_stream(main)
        with torch.npu.stream(side):
            ahead.append(next(batches).to("npu", non_blocking=True))
        return model(batch).sum().item()

    return prefetch_stream


def _offload(model, x):
    model = copy.deepcopy(model)
    enable_offload(model, model.layers, min_reserved_blocks_count=1)

    def offload():
        return model(x).sum().item()

    return offload


def _case(model_name, step):
    return Case(f"{model_name} encoder, {step.__name__}", {"rules on": step, "rules off": _hidden(step)})


def _hidden(step):
    """foothill's own calls skip every check, and leave no stamp."""

    def run():
        with interception.internal():
            return step()

    return run


def _tracking_memory():
    """Each call takes a slice of its own, so no access simply replaces an earlier one."""
    x, side, main = torch.ones(1 << 20, device="npu"), torch.npu.Stream(), torch.npu.current_stream()
    starts, resident = iter(range(OPERATIONS)), []
    for _ in range(10):
        for _ in range(OPERATIONS // 10 // 100):
            side.wait_stream(main)
            with torch.npu.stream(side):
                results = [x.narrow(0, next(starts), 64).neg() for _ in range(50)]
            main.wait_stream(side)
            for result in results:
                x.narrow(0, next(starts), 64).add_(result)
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 10)
    growth = [size - resident[0] for size in resident[1:]]
    print(f"\nKiB of resident memory gained since the first tenth of {OPERATIONS:,} calls on two streams: {growth}")


def _compare_in_pairs(title, cases, seconds):
    """The difference is smaller than the machine's drift, so each step is set against the one next to it."""
    rows = [["case", "rules on", "over rules off"]]
    for case in cases if selected(title) else ():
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
    _compare_in_pairs("Card rules, steps on one stream", _steps(), 1)
    with torch.npu.stream(torch.npu.Stream()):
        _compare_in_pairs("Card rules, steps on a second stream", _steps(), 1)
    torch.npu.synchronize()
    _compare_in_pairs("Card rules, steps with non_blocking copies", _steps_with_copies(), 1)
    if selected("tracking memory") and not settings.check_only:
        _tracking_memory()
