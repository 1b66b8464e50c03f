import json
import os
import signal
import subprocess
import sys

import pytest
from support.datafiles import delimited, reviews, save

STUDY = """
data = "toy.csv"
norm = ["ln", "balanced"]
seeds = 2
steps = 20
width = 8
layers = 1
device = "cpu"

[variants.reckless]
norm = "ln"
learning_rate = 1e30
"""
COMMAND = [sys.executable, "-m", "tidnorm", "study", "toy.toml"]


@pytest.mark.skipif(os.name != "posix", reason="sends signals to a process group")
@pytest.mark.parametrize("stop", ["kill", pytest.param("Ctrl-C", marks=pytest.mark.slow)])
def test_a_stopped_study_repeats_no_finished_run(tmp_path, stop):
    save(tmp_path / "data/toy.csv", delimited(reviews()))
    save(tmp_path / "toy.toml", STUDY)
    options = {"cwd": tmp_path, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(COMMAND, start_new_session=True, **options) as first:
        next(line for line in first.stdout if line.startswith("[1/6]"))
        first.kill() if stop == "kill" else os.killpg(first.pid, signal.SIGINT)
        rest = first.stdout.read()  # Ends only when the workers, which share the pipe, have ended too.
    assert first.returncode != 0
    assert "Traceback" not in rest
    assert ("the same command resumes" in rest) == (stop == "Ctrl-C")
    runs = tmp_path / "tidnorm-study/runs"
    finished = {path: path.stat().st_mtime_ns for path in runs.glob("[!.]*.json")}
    assert 1 <= len(finished) < 6

    second = subprocess.run(COMMAND, check=True, **options)
    assert f"6 runs: {len(finished)} finished, {6 - len(finished)} to do." in second.stdout
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    statuses = sorted(json.loads(path.read_text())["status"] for path in runs.glob("[!.]*.json"))
    assert statuses == ["diverged"] * 2 + ["done"] * 4
    assert "2 runs diverged" in (tmp_path / "tidnorm-study/toy/table.md").read_text(encoding="utf-8")
