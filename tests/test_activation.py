"""Each case in which the Ascend names are served or hidden."""

import os
import re
import subprocess
import sys
from importlib import import_module, metadata

import pytest

from foothill import activation, cli
from foothill.activation import Finder


def run(program, setting="", path=None):
    env = {**os.environ, "FOOTHILL": setting, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", program], env=env, cwd=path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def served():
    names = [name for name in activation.NAMES if Finder.find_spec(name)]
    distributions = list(metadata.distributions(name="torch_npu"))
    assert bool(distributions) == bool(names)
    return bool(names)


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    monkeypatch.delenv("FOOTHILL", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(activation, "_has_gpu_node", lambda: False)


def test_torch_is_stock_until_a_name_is_imported():
    run("""
import sys
assert {name for name in sys.modules if "foothill" in name} == {"foothill", "foothill.activation"}
assert "importlib.metadata" not in sys.modules
import importlib.metadata, importlib.util, foothill
assert importlib.util.find_spec("torch_npu")
version = importlib.metadata.version("torch_npu")
assert "torch" not in sys.modules
import torch
assert not hasattr(torch, "npu") and not foothill.is_active()
assert torch._C._get_privateuse1_backend_name() == "privateuseone"
import torch_npu
assert foothill.is_active() and torch_npu.__version__ == version
""")


def test_on_makes_import_torch_enough():
    run("import torch, foothill; assert foothill.is_active() and torch.ones(1).npu().item() == 1", "on")


@pytest.mark.parametrize("first", ["torch_npu", "foothill.device.core"])
def test_on_with_one_of_ours_imported_before_torch(first):
    run(f"import {first}, foothill, torch; assert foothill.is_active() and torch.npu.is_available()", "on")


def test_real_torch_npu_wins_even_when_on(tmp_path):
    (tmp_path / "torch_npu.py").write_text("real = True")
    run(
        """
import importlib.util, foothill, torch, torch_npu
assert torch_npu.real and not foothill.is_active() and not hasattr(torch, "npu")
assert importlib.util.find_spec("mindiesd") is None
""",
        "on",
        tmp_path,
    )


def test_off_hides_names_and_metadata(monkeypatch, capsys):
    assert served()
    monkeypatch.setenv("FOOTHILL", "off")
    assert not served()
    assert cli.main(["info"]) == 0
    assert "off: FOOTHILL=off is set" in capsys.readouterr().out


def test_info_names_the_chip_or_the_bad_setting(monkeypatch, capsys):
    assert cli.main(["info"]) == 0
    assert "a2: Ascend910B1, 64 GiB" in capsys.readouterr().out
    monkeypatch.setenv("FOOTHILL", "maybe")
    assert cli.main(["info"]) == 1
    assert "not 'maybe'" in capsys.readouterr().err


def test_unknown_setting_is_an_error_for_our_names_alone(monkeypatch):
    monkeypatch.setenv("FOOTHILL", "yes")
    assert Finder.find_spec("something_else") is None
    with pytest.raises(ValueError, match="FOOTHILL must be 'on', 'off' or unset, not 'yes'"):
        Finder.find_spec("torch_npu")


def test_usable_cuda_hides_until_on(monkeypatch):
    monkeypatch.setattr(activation, "_has_gpu_node", lambda: True)
    monkeypatch.setattr(activation, "_torch_has_gpu_support", lambda: True)
    assert not served()
    assert "FOOTHILL=on" in activation.why_hidden()
    monkeypatch.setenv("FOOTHILL", "on")
    assert served()


@pytest.mark.parametrize(("visible", "cuda_build"), [("", True), ("-1", True), ("0", False)])
def test_unusable_cuda_hides_nothing(monkeypatch, visible, cuda_build):
    monkeypatch.setattr(activation, "_has_gpu_node", lambda: True)
    monkeypatch.setattr(activation, "_torch_has_gpu_support", lambda: cuda_build)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert served()


def test_gpu_support_is_read_as_torch_reports_it():
    import torch

    assert activation._torch_has_gpu_support() == bool(torch.version.cuda or torch.version.hip)


@pytest.mark.parametrize("version", ["2.10.1+cpu", "2.15.0.dev20270101", "3.11.0", "2.2.0"])
def test_an_unsupported_torch_is_named(monkeypatch, version):
    monkeypatch.setattr(activation, "_torch_build", lambda: {"__version__": version})
    monkeypatch.setenv("FOOTHILL", "on")
    message = re.escape(f"foothill is off: it supports torch 2.11 to 2.14, but torch {version} is installed")
    with pytest.warns(RuntimeWarning, match=message):
        assert not served()
    with pytest.raises(SystemExit, match=message):
        cli.main(["demo"])


@pytest.mark.parametrize("version", ["2.11.0a0+git1234", "2.14.7+cu130"])
def test_the_supported_versions_are_those_that_pip_is_told(monkeypatch, version):
    monkeypatch.setattr(activation, "_torch_build", lambda: {"__version__": version})
    assert served()
    assert "torch<2.15,>=2.11" in metadata.requires("foothill")


def test_installers_do_not_see_torch_npu():
    assert metadata.version("torch-npu").endswith("+foothill")
    assert not list(metadata.distributions(name="torch_npu", path=list(sys.path)))
    assert "torch_npu" not in {distribution.name for distribution in metadata.distributions()}


def test_no_module_loads_under_a_second_name():
    with pytest.raises(ImportError, match="public names"):
        import_module("foothill.dropin.torch_npu")
