"""Every `check_*` function of the files beside this one, on 2 ranks and on 4. One process starts them all."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CHECKS = [
    name for file in sorted(HERE.glob("on_*.py")) for name in re.findall(r"^def (check_\w+)", file.read_text(), re.M)
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, HERE / "run_ranks.py", folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as launcher:
        try:
            _, errors = launcher.communicate(timeout=1500)
        except BaseException:
            os.killpg(launcher.pid, signal.SIGKILL)
            raise
    assert launcher.returncode == 0, errors
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(outcomes, name, size):
    for rank in range(size):
        outcome = outcomes[f"{size}-{rank}"].get(name, "it did not run")
        assert outcome == "passed", f"rank {rank}: {outcome}"
