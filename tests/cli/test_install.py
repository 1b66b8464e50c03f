"""The package as a newcomer gets it. The extras that the other tests need also cap versions."""

import os
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest


def test_help_does_not_wait_for_the_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "tidnorm", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert imported & {"typer", "torch", "numpy", "matplotlib"} == {"typer"}


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="finds the scripts under bin")
def test_an_install_without_extras_does_the_main_job(tmp_path):
    def run(program, *arguments, check=True):
        command = [tmp_path / "venv/bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, check=check)

    venv.create(tmp_path / "venv", with_pip=True)
    run("pip", "install", "--no-compile", f"torch=={version('torch').partition('+')[0]}")
    run("pip", "wheel", "--no-deps", Path(__file__).parents[2])
    run("pip", "install", "--no-compile", *tmp_path.glob("*.whl"))
    run("tidnorm", "compare", "--steps", "30", "--out", "out")
    assert "<svg" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert list(tmp_path.glob("venv/lib/*/site-packages/tidnorm/py.typed"))
    assert "[onnx]" in run("tidnorm", "export", "out/models/bn-post-0", "model.onnx", check=False).stderr
