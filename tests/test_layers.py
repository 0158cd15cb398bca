"""Imports point down the list of layers, and never up."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import foothill
from foothill.activation import NAMES

PACKAGE = Path(foothill.__file__).parent
# Top first. Any other module of the package, such as cli, stands above them all.
LAYERS = ["dropin", "device", "fused", "graph", "card", "ops", "kernel", "runtime", "activation"]


def depth(module):
    root, _, rest = module.partition(".")
    if root in NAMES:
        return 0
    layer = rest.partition(".")[0]
    if root != "foothill" or layer in ("", *foothill.__all__):
        return len(LAYERS)
    return LAYERS.index(layer) if layer in LAYERS else -1


def upward_imports(module, source):
    imported = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            imported += [f"{base}.{alias.name}" for alias in node.names]
    return [name for name in imported if depth(name) < depth(module)]


def test_imports_point_down():
    faults = {}
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        if found := upward_imports(module, path.read_text()):
            faults[module] = found
    # The one exception: under FOOTHILL=on, `import torch` imports torch_npu.
    assert faults == {"foothill.activation": ["torch_npu"]}


@pytest.mark.parametrize(
    "source",
    [
        "import foothill.device.options",
        "from foothill import graph",
        "from ..card import chips",
        "from foothill.cli import main",
        "def late():\n    import torch_npu",
    ],
)
def test_an_upward_import_is_found(source):
    assert upward_imports("foothill.ops.copy", source)
