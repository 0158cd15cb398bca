"""Decides whether foothill stands in for the Ascend packages, and serves their names.

`foothill.pth` calls `install` at every start of Python, so anything slow to import is imported where it is used.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from importlib.metadata import Distribution, DistributionFinder
    from types import ModuleType
    from typing import Any

NAMES = ("torch_npu", "mindiesd", "ops_multimodal_fusion", "pypto")
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 14)
_DROPIN = os.path.join(os.path.dirname(__file__), "dropin")


def is_active() -> bool:
    """Whether this process has turned on foothill's npu device, rather than a card's or none."""
    origin = getattr(sys.modules.get("torch_npu"), "__file__", None) or ""
    return origin.startswith(_DROPIN + os.sep)


def why_hidden() -> str | None:
    """Why the Ascend names are not served in this process, or None if they are."""
    setting = _setting()
    if setting not in ("", "on", "off"):
        raise ValueError(f"FOOTHILL must be 'on', 'off' or unset, not {setting!r}")
    if setting == "off":
        return "FOOTHILL=off is set"
    if origin := _real_torch_npu():
        return f"a real torch_npu is installed at {origin}"
    if reason := _why_torch_will_not_do():
        return reason
    if setting != "on" and _cuda_is_usable():
        return "npu would take CUDA's place as torch's accelerator; set FOOTHILL=on to allow that"
    return None


def install() -> None:
    if Finder not in sys.meta_path:
        sys.meta_path.append(Finder)


def autoload() -> None:
    """Turn the device on under FOOTHILL=on. torch calls this at the end of `import torch`."""
    if _setting() == "on" and _is_served():
        install()
        import torch_npu  # noqa: F401


class Finder:
    """Serves the packages in dropin/ under their public names, and the metadata of torch_npu."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in NAMES or not _is_served():
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [_DROPIN])

    @staticmethod
    def find_distributions(context: "DistributionFinder.Context | None" = None) -> "list[Distribution]":
        # Installers list everything, or search paths of their own. They must not think that torch_npu is installed.
        if context is None or context.name is None or context.path is not sys.path:
            return []
        if context.name.lower().replace("-", "_") != "torch_npu" or why_hidden():
            return []
        return [_torch_npu_distribution()]


def torch_npu_version(torch_version: str) -> str:
    """torch_npu is numbered like the torch that it extends."""
    return torch_version.partition("+")[0] + "+foothill"


def _is_served() -> bool:
    """Libraries look for torch_npu unasked, so the wrong torch draws a warning and not an error."""
    reason = why_hidden()
    if reason and reason == _why_torch_will_not_do():
        import warnings

        warnings.warn(f"foothill is off: {reason}", RuntimeWarning, stacklevel=1)  # so it is shown once
    return reason is None


def _why_torch_will_not_do() -> str | None:
    """foothill uses private parts of torch, in Python and in C++, so under another version it might even crash."""
    version = _torch_build().get("__version__", "")
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
    if OLDEST_TORCH <= release <= NEWEST_TORCH:
        return None
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST_TORCH, NEWEST_TORCH))
    return f"it supports torch {oldest} to {newest}, but {f'torch {version}' if version else 'no torch'} is installed"


def _setting() -> str:
    return os.environ.get("FOOTHILL", "").lower()


def _real_torch_npu() -> str | None:
    for finder in sys.meta_path:
        spec = None if finder is Finder else finder.find_spec("torch_npu", None)
        if spec is not None and spec.origin is not None and not spec.origin.startswith(_DROPIN + os.sep):
            return spec.origin
    return None


def _cuda_is_usable() -> bool:
    """Asks neither torch, which is slow to import, nor the driver, which would break a later fork."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1") or not _has_gpu_node():
        return False
    return _torch_has_gpu_support()


def _has_gpu_node() -> bool:
    from glob import glob

    # NVIDIA's driver, the GPU of WSL, and ROCm, which torch also calls "cuda".
    return any(glob(pattern) for pattern in ("/dev/nvidia[0-9]*", "/dev/dxg", "/dev/kfd"))


def _torch_has_gpu_support() -> bool:
    build = _torch_build()
    return bool(build.get("cuda") or build.get("hip"))


def _torch_build() -> "dict[str, Any]":
    """What `torch.version` holds, without importing torch."""
    if "torch.version" in sys.modules:
        return vars(sys.modules["torch.version"])
    from importlib.util import find_spec
    from runpy import run_path

    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return {}
    return run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))


def _torch_npu_distribution() -> "Distribution":
    from importlib import metadata
    from pathlib import Path

    files = {
        "METADATA": (
            f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {torch_npu_version(metadata.version('torch'))}\n"
            "Summary: foothill's stand-in for torch_npu\n"
        ),
        "top_level.txt": "torch_npu\n",
    }

    class Served(metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: "str | os.PathLike[str]") -> Path:
            return Path(_DROPIN, path)

    return Served()
