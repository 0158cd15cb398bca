"""Only one module of the package uses torch's private Python API."""

import ast
import re
from pathlib import Path

import pytest
import torch

import foothill
from foothill.runtime import internals

HOME = Path(internals.__file__)


def is_private(name):
    return re.match("_[^_]", name) is not None


# Such as `_schema`, which is reached through an object and not through a module.
MEMBERS = {
    node.attr
    for node in ast.walk(ast.parse(HOME.read_text()))
    if isinstance(node, ast.Attribute) and is_private(node.attr)
}


def private_uses(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            found += [path for path in paths if path.startswith("torch.") and any(map(is_private, path.split(".")))]
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_operator = owner.startswith(("aten", "torch.ops")) or (
                owner == "torch" and hasattr(torch.ops.aten, node.attr)
            )
            if not is_operator and (re.match(r"(torch|dist)\b", owner) or (node.attr in MEMBERS and owner != "self")):
                found.append(ast.unparse(node))
    return found


def test_private_api_is_used_in_one_place():
    uses = {path: private_uses(path.read_text()) for path in Path(foothill.__file__).parent.rglob("*.py")}
    assert [(path.name, found) for path, found in uses.items() if found and path != HOME] == []


@pytest.mark.parametrize(
    "source", ["torch._C._has_storage(x)", "from torch.utils import _pytree", "import torch._dynamo", "op._schema.name"]
)
def test_a_private_use_is_found(source):
    assert private_uses(source)
