import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_demonstration_shows_each_failure(monkeypatch, capsys):
    run("why_batch_norm_fails.py", monkeypatch=monkeypatch)
    rows = [list(map(float, re.findall(r"([\d.]+)%", line))) for line in capsys.readouterr().out.splitlines()]
    alike, unlike, padded, small = filter(None, rows)
    assert max(alike) < 5 and min(*unlike[:2], *small[:2]) > 25
    assert padded[0] > 3 * padded[1]
    assert {row[2] for row in (alike, unlike, padded, small)} == {0}


@pytest.mark.slow
def test_training_folding_and_exporting(tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnxruntime")
    run("train_fold_export.py", tmp_path / "out", monkeypatch=monkeypatch)
    converted, folded = map(float, re.findall(r"model: ([\d.]+)%", capsys.readouterr().out))
    assert converted == folded > 90
    assert {"model.onnx", "tidnorm.json"} <= {path.name for path in (tmp_path / "out").iterdir()}
