"""The `foothill` command."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from foothill import activation
from foothill.card import chips, report, rules
from foothill.runtime import paths


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="foothill", description="Huawei Ascend's PyTorch stack, with no Ascend card.")
    parser.add_argument("--version", action="version", version=f"foothill {metadata.version('foothill')}")
    commands = parser.add_subparsers(title="commands", required=True)
    info = commands.add_parser("info", help="show the chip, the processor, the cache and why foothill is on or off")
    info.set_defaults(run=_info)
    commands.add_parser(
        "demo", help="run a diffusion transformer block on the device, check it and time it beside the CPU"
    ).set_defaults(run=_demo)
    cache = commands.add_parser("cache", help="show what the cache of built code holds")
    cache.add_argument("--clear", action="store_true", help="empty it; all of it is built again when it is needed")
    cache.set_defaults(run=_cache)
    _describe_run(commands.add_parser("run", help="run a program on the device, and report what a card would refuse"))
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)


def _describe_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chip", type=str.lower, choices=chips.CHIPS, help="default: FOOTHILL_CHIP, or else a2")
    parser.add_argument("--keep-going", action="store_true", help="let each fault pass, and list them all at the end")
    parser.add_argument("--ignore", action="append", default=[], metavar="RULE", help="switch a rule off; may repeat")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(run=_run, fail=parser.error)


def _run(arguments: argparse.Namespace) -> int:
    """The program gets its own process, and the settings reach every process that it starts."""
    program = ["-m", *arguments.module, *arguments.script] if arguments.module else arguments.script
    if not program:
        arguments.fail("name a script, or a module with -m")
    os.environ["FOOTHILL"] = "on"
    if reason := activation.why_hidden():
        raise SystemExit(f"foothill is off: {reason}")
    ignored = " ".join([os.environ.get("FOOTHILL_IGNORE", ""), *arguments.ignore]).replace(",", " ").split()
    try:
        chip = chips.named(arguments.chip) if arguments.chip else chips.current()
        settings = {"FOOTHILL_CHIP": chip.key, "FOOTHILL_IGNORE": ",".join(rules.named(name).name for name in ignored)}
    except ValueError as error:
        arguments.fail(str(error))
    if arguments.keep_going:
        settings["FOOTHILL_KEEP_GOING"] = "1"
    with tempfile.TemporaryDirectory(prefix="foothill-", ignore_cleanup_errors=True) as folder:
        status = _wait_for([sys.executable, *program], os.environ | settings | {report.FOLDER_SETTING: folder})
        summary = report.load(folder, chip.key) | {"exit_status": status}
    print(f"\n{report.as_text(summary)}", file=sys.stderr)
    if status:
        print(f"The program stopped with status {status}.", file=sys.stderr)
    if arguments.json:
        try:
            arguments.json.write_text(json.dumps(summary, indent=2) + "\n")
        except OSError as error:
            raise SystemExit(f"foothill: cannot write the report: {error}") from None
    return status or int(bool(summary["faults"]))


def _wait_for(command: Sequence[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment) as program:
        # The terminal sends Ctrl-C to the program too. Either way, there is a report once it has stopped.
        handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: program.terminate()}
        previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        status = program.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _demo(arguments: argparse.Namespace) -> int:
    if reason := activation.why_hidden():
        raise SystemExit(f"foothill is off: {reason}")
    from foothill import demo

    return 0 if demo.run() else 1


def _cache(arguments: argparse.Namespace) -> int:
    try:
        for name, bound in paths.BYTES_KEPT.items():
            folder = paths.cache_dir(name)
            for entry in paths.entries(folder) if arguments.clear else ():
                entry.unlink(missing_ok=True)
            sizes = [paths.disk_bytes(status.st_size) for status in paths.entries(folder).values()]
            print(f"{len(sizes):>6} files {sum(sizes) / 2**20:>8.1f} of {bound >> 20:>3} MiB  {folder}")
    except OSError as error:
        raise SystemExit(f"foothill: {error}") from None
    return 0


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

    from foothill.device import core
    from foothill.kernel.llvm.processor import host

    chip, processor, cache = chips.current(), host(), paths.cache_dir("kernels").parent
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
