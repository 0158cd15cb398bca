"""What the card's rules cost: a model step with them and without, and the memory that race tracking holds."""

import resource

import torch
import torch_npu  # noqa: F401

from benchmarks.harness import Case, compare, selected, settings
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
    peaks = []
    for _ in range(10):
        for _ in range(OPERATIONS // 10 // 100):
            side.wait_stream(main)
            with torch.npu.stream(side):
                for _ in range(50):
                    y = x * 2
            main.wait_stream(side)
            for _ in range(50):
                x = y * 0.5
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    print(f"\nPeak memory grew by {peaks[-1] - peaks[0]} KiB over the last 90% of {OPERATIONS:,} calls on two streams")


def main():
    compare("Card rules, one stream", _cases(), seconds=2)
    with torch.npu.stream(torch.npu.Stream()):
        compare("Card rules, on a second stream", _cases(), seconds=0.5)
    torch.npu.synchronize()
    if selected("tracking memory") and not settings.check_only:
        _tracking_memory()
