"""The `foothill` command."""

import argparse
import os
from collections.abc import Sequence
from importlib import metadata

from foothill import activation


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="foothill", description="Huawei Ascend's PyTorch stack, with no Ascend card.")
    parser.add_argument("--version", action="version", version=f"foothill {metadata.version('foothill')}")
    commands = parser.add_subparsers(title="commands", required=True)
    commands.add_parser(
        "info", help="show the chip, the processor, the cache and why foothill is on or off"
    ).set_defaults(run=_info)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)


def _info(arguments: argparse.Namespace) -> int:
    rows = {"foothill": metadata.version("foothill"), "torch": metadata.version("torch"), "state": _state()}
    for label, value in rows.items():
        print(f"{label:<10} {value}")
    return 0


def _state() -> str:
    if reason := activation.why_hidden():
        return f"off: {reason}"
    if os.environ.get("FOOTHILL"):
        return "on for every program that imports torch (FOOTHILL=on)"
    return f"on for programs that import any of {', '.join(activation.NAMES)}"
