import errno
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.torch import load_file
from support.toy_tasks import SMALL, write_reviews
from torch import empty
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from typer.testing import CliRunner

from tidnorm import InputError, TidnormError, load
from tidnorm.cli import app
from tidnorm.experiments.step import Step
from tidnorm.experiments.tasks.base import Task
from tidnorm.experiments.trained import load_trained

COMPARE = ["compare", "reviews.csv", "--config", "small.toml"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_reviews(Path("reviews.csv"))
    write_config()


def write_config(**overrides):
    settings = SMALL | {"steps": 6, "checkpoint_seconds": 0} | overrides
    Path("small.toml").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))


def tidnorm(*arguments, stdin=None):
    result = CliRunner().invoke(app, list(arguments), input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def weights(folder, norm):
    return load_file(f"{folder}/models/{norm}-post-0/model.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_built_in_data_needs_no_arguments_and_its_model_restores_text():
    output = tidnorm("compare", "--norms", "balanced", "--steps", "60")
    (run,) = results("runs/docstrings")["runs"]
    assert run["metric"] == "F1"
    assert run["score"] > run["baseline"] + 20
    assert f"{run['score']:.1f}" in output
    restored = tidnorm(
        "predict", f"runs/docstrings/{run['model']}", stdin="return the name of the file\n?!\n"
    )
    assert restored == "Return the name of the file.\n\n"


def test_a_comparison_writes_its_results_report_and_models():
    tidnorm(
        *COMPARE, "--norms", "LN, bn", "--placement", "pre", "--seeds", "2", "--steps", "3", "--out", "out"
    )
    runs = results("out")["runs"]
    assert [(run["norm"], run["seed"]) for run in runs] == [("ln", 0), ("bn", 0), ("ln", 1), ("bn", 1)]
    assert {(run["placement"], run["steps"], run["settings"]["width"]) for run in runs} == {("pre", 3, 32)}
    assert all(runs[1][key] > 0 for key in ("score", "score_batch_stats", "mean_tid", "var_tid", "gap"))
    assert "<svg" in Path("out/report.html").read_text(encoding="utf-8")
    assert tidnorm("predict", "out/models/bn-pre-1", stdin="purr\n") in ("cat\n", "dog\n")
    inputs = load_trained("out/models/bn-pre-1").diagnosis_inputs(Path("reviews.csv"), 1, print)
    (batch,) = inputs["batches"]
    logits = load("out/models/bn-pre-1")(batch["tokens"], batch["mask"])
    assert_close(inputs["loss_fn"](logits, batch), cross_entropy(logits, batch["labels"]))


def test_nothing_is_overwritten():
    tidnorm(*COMPARE, "--norms", "ln")
    before = contents("runs/reviews")
    with pytest.raises(InputError, match="runs/reviews already holds another run"):
        tidnorm(*COMPARE, "--norms", "ln", "--out", "runs/reviews")
    tidnorm(*COMPARE, "--norms", "ln")
    assert results("runs/reviews-2")["complete"]
    assert contents("runs/reviews") == before


def test_a_folder_in_use_is_refused():
    with FileLock("out/.lock"), pytest.raises(InputError, match="Another comparison is writing to out"):
        tidnorm(*COMPARE, "--out", "out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], r"missing\.csv"),
        (["reviews.csv", "--norms", "ln,group"], "Unknown norm 'group'"),
        (["reviews.csv", "--norms", ","], "Unknown norm ''"),
        (["reviews.csv", "--placement", "middle"], "Unknown placement"),
        (["reviews.csv", "--preset", "huge"], "Unknown preset"),
        (["reviews.csv", "--task", "sing"], "Unknown task"),
        (["reviews.csv", "--config", "missing.toml"], r"Cannot read missing\.toml"),
        (["reviews.csv", "--out", "reviews.csv"], "Cannot write to reviews.csv"),
        (["--task", "lm"], "--task lm needs a DATA path"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(arguments, message):
    with pytest.raises(InputError, match=message):
        tidnorm("compare", *arguments)
    assert sorted(path.name for path in Path().iterdir()) == ["reviews.csv", "small.toml"]


@pytest.mark.parametrize("fault", ["interrupt", "full disk"])
def test_after_a_fault_the_same_command_repeats_no_finished_run(fault, monkeypatch):
    command, taken, step = [*COMPARE, "--norms", "ln,bn", "--out", "out"], [], Step.__call__

    def no_space(path, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def failing(self, index):
        taken.append(index)
        if len(taken) == 9 and fault == "interrupt":
            raise KeyboardInterrupt
        if len(taken) == 9:
            disk.setattr(Path, "write_bytes", no_space)
        step(self, index)

    monkeypatch.setattr(Step, "__call__", failing)
    with monkeypatch.context() as disk:
        result = CliRunner().invoke(app, command)
    if fault == "interrupt":
        assert (result.exit_code, "Interrupted after 1 of 2 runs" in result.stderr) == (130, True)
    else:
        assert isinstance(result.exception, TidnormError)
        assert "checkpoint.pt: No space left" in str(result.exception)
    (finished,) = results("out")["runs"]
    with pytest.raises(InputError, match="already holds another run"):
        tidnorm(*command, "--steps", "7")
    Path("out/models/bn-post-0/model.safetensors").touch()  # As if a kill had come while it was saving.
    tidnorm(*command)
    assert taken[9:] == [2, 3, 4, 5]
    assert results("out")["runs"][0] == finished


def test_a_model_too_large_for_memory_is_explained(monkeypatch):
    monkeypatch.setattr(Task, "build_model", lambda task: empty(2**55))
    with pytest.raises(TidnormError, match="machine is out of memory"):
        tidnorm(*COMPARE)


def test_divergence_is_an_error_that_keeps_the_results():
    write_config(learning_rate=1e30)
    with pytest.raises(TidnormError, match="1 of 1 runs diverged"):
        tidnorm(*COMPARE, "--norms", "ln", "--out", "out")
    assert results("out")["runs"][0]["status"] == "diverged"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("task.json", lambda text: text[:50], r"task\.json is cut short"),
        ("task.json", lambda text: text.replace('"version": 1', '"version": 2'), "newer tidnorm"),
        ("tokenizer.json", lambda text: text[:50], r"tokenizer\.json is cut short"),
    ],
)
def test_predict_names_a_damaged_or_newer_file(name, damage, message):
    tidnorm(*COMPARE, "--norms", "ln", "--steps", "1", "--out", "out")
    path = Path("out/models/ln-post-0", name)
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=message):
        tidnorm("predict", str(path.parent), stdin="purr\n")


@pytest.mark.slow
def test_a_killed_process_resumes_to_the_same_weights():
    write_config(steps=400)
    command = [sys.executable, "-m", "tidnorm", *COMPARE, "--norms", "balanced", "--out"]
    subprocess.run([*command, "alone"], check=True)
    with subprocess.Popen([*command, "killed"]) as process:
        while process.poll() is None and not Path("killed/models/balanced-post-0/checkpoint.pt").exists():
            time.sleep(0.01)
        process.kill()
    assert not results("killed")["runs"]
    subprocess.run([*command, "killed"], check=True)
    assert_close(weights("killed", "balanced"), weights("alone", "balanced"), rtol=0, atol=0)


def test_two_processes_train_as_one_does(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    write_config(dropout=0, token_dropout=0, batch_size=15, steps=10, learning_rate=0.003, penalty_weight=1)
    arguments = [*COMPARE, "--norms", "rbn,balanced", "--out"]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "-m", "tidnorm"]
    subprocess.run([sys.executable, "-m", *launch, *arguments, "two"], check=True, timeout=600)
    tidnorm(*arguments, "one")
    for one, two in zip(results("one")["runs"], results("two")["runs"], strict=True):
        assert (one["processes"], two["processes"]) == (1, 2)
        assert two["curves"]["train_loss"] == pytest.approx(one["curves"]["train_loss"], rel=1e-3)
        assert_close(*(weights(out, one["norm"])["head.weight"] for out in ("one", "two")), rtol=0, atol=1e-4)
