"""The `foothill` command."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata

from foothill import activation


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="foothill", description="Huawei Ascend's PyTorch stack, with no Ascend card.")
    parser.add_argument("--version", action="version", version=f"foothill {metadata.version('foothill')}")
    commands = parser.add_subparsers(title="commands", required=True)
    info = commands.add_parser("info", help="show the chip, the processor, the cache and why foothill is on or off")
    info.set_defaults(run=_info)
    commands.add_parser(
        "demo", help="run a diffusion transformer block on the device, check it and time it beside the CPU"
    ).set_defaults(run=_demo)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)


def _demo(arguments: argparse.Namespace) -> int:
    if reason := activation.why_hidden():
        raise SystemExit(f"foothill is off: {reason}")
    from foothill import demo

    return 0 if demo.run() else 1


def _info(arguments: argparse.Namespace) -> int:
    try:
        for label, value in _facts():
            print(f"{label:<10} {value}", flush=True)
    except (ValueError, OSError, RuntimeError) as error:  # a bad setting, or a device that could not be built
        print(f"foothill: {error}", file=sys.stderr)
        return 1
    return 0


def _facts() -> Iterator[tuple[str, str]]:
    yield "foothill", metadata.version("foothill")
    yield "state", _state()

    import torch

    from foothill.card import chips
    from foothill.device import core
    from foothill.kernel.llvm.processor import host
    from foothill.runtime.paths import cache_dir

    chip, processor, cache = chips.current(), host(), cache_dir("kernels").parent
    yield "torch", torch.__version__
    yield "chip", f"{chip.key}: {chip.name}, {chip.memory >> 30} GiB"
    yield "processor", f"{processor.cpu}, {processor.name}, {torch.get_num_threads()} threads"
    yield "cache", str(cache)
    if activation.why_hidden() is None:
        import torch_npu

        if not core.is_active():
            core.require()
        yield "devices", str(torch_npu.npu.device_count())


def _state() -> str:
    if reason := activation.why_hidden():
        return f"off: {reason}"
    if os.environ.get("FOOTHILL"):
        return "on for every program that imports torch (FOOTHILL=on)"
    return f"on for programs that import any of {', '.join(activation.NAMES)}"
