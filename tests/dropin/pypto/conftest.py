import linecache

import pypto
import pytest


@pytest.fixture(autouse=True)
def fresh_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TILE_FWK_OUTPUT_DIR", raising=False)
    yield
    pypto.set_verify_options(enable_pass_verify=False, rtol=None, atol=None, output_dir=None, draw_mismatch=False)
    pypto.set_verify_golden_data()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore::pypto.TileShapeWarning"))


@pytest.fixture
def blamed():
    """The text of the line that an error points at."""
    return lambda caught: linecache.getline(*caught.value.source)


@pytest.fixture
def verified():
    """Call a kernel, with every stage compared with what is expected of its results."""

    def call(kernel, *args, expected):
        pypto.set_verify_options(enable_pass_verify=True)
        pypto.set_verify_golden_data(goldens=expected)
        results = kernel(*args)
        pypto.set_verify_options(enable_pass_verify=False)
        return results

    return call
