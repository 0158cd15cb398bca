"""Every check that needs a GPU: `python tests/on_gpu.py [PYTEST_ARGUMENTS]`. It installs nothing.

With no test named, it runs those of the CUDA backing and the fuser, and the acceptance tests in ../shared if they are
there.
"""

import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OUR_TESTS = ("tests/gpu", "tests/graph/test_random_graphs.py")
NEEDED = ("torch", "triton", "numpy", "llvmlite", "expecttest", "safetensors", "pytest")


def main(arguments):
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        return f"{sys.executable} lacks {', '.join(missing)}. Install them, or name another Python in PYTHON."
    os.environ.update(FOOTHILL="on", FOOTHILL_BACKING="cuda")
    sys.path.insert(0, str(ROOT / "src"))
    import pytest

    from foothill import activation

    activation.install()
    import torch_npu  # noqa: F401 (it raises if there is no GPU)

    with tempfile.TemporaryDirectory() as copy:  # so that nothing is written among the acceptance tests
        # Some tests start a Python of their own, which must find this checkout too.
        shutil.copy(ROOT / "src/foothill.pth", Path(copy, "sitecustomize.py"))
        paths = (copy, str(ROOT / "src"), os.environ.get("PYTHONPATH"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if not any(Path(argument.partition("::")[0]).exists() for argument in arguments):
            shared = [folder for name in ("seeds", "cases") if (folder := ROOT.parent / "shared" / name).is_dir()]
            copied = [shutil.copytree(folder, Path(copy, folder.name)) for folder in shared]
            arguments = [*arguments, *(ROOT / path for path in OUR_TESTS), *copied]
        options = ["-q", "-c", ROOT / "pyproject.toml", "-o", f"cache_dir={copy}/cache"]
        return pytest.main([str(item) for item in (*options, *arguments)])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
