import json
import math
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support.toy_tasks import TASKS, toy_data, toy_examples, toy_settings
from torch.testing import assert_close

from tidnorm import InputError
from tidnorm.experiments.presets import settings_for
from tidnorm.experiments.run import run
from tidnorm.experiments.step import Step
from tidnorm.experiments.tasks import prepare
from tidnorm.experiments.trained import load_trained
from tidnorm.formats import split_examples
from tidnorm.layers import NORM_NAMES

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def train(task, folder=None, **overrides):
    return run(toy_data(task), toy_settings(task, **overrides), folder)


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def steps_taken(monkeypatch):
    """The index of every step taken. Setting `.stop` interrupts training at that index, once."""

    class Taken(list):
        stop = None

    taken, step = Taken(), Step.__call__

    def counted(self, index):
        if index == taken.stop:
            taken.stop = None
            raise KeyboardInterrupt
        taken.append(index)
        step(self, index)

    monkeypatch.setattr(Step, "__call__", counted)
    return taken


@pytest.mark.parametrize(
    ("task", "given", "expected"),
    [
        ("tag", ["red pink, blue grey", ""], ["red/O pink/B-AFTER ,/O blue/O grey/B-AFTER", ""]),
        ("classify", ["bark bark red", "", "pink purr purr"], ["dog", "", "cat"]),
        ("lm", ["blue black", "pink"], ["blue black white pink grey brown", "pink grey brown"]),
        ("translate", ["red blue black white grey", ""], ["rouge bleu noir blanc gris", ""]),
        ("image", None, None),
    ],
)
def test_each_task_learns_and_its_saved_model_predicts(task, given, expected, tmp_path):
    result = train(task, tmp_path, steps=250 if task == "translate" else 80, dropout=0, token_dropout=0)
    if task == "lm":
        assert result["score"] < 2 < 6 < result["baseline"]
    else:
        assert result["score"] > 85 > 65 > result["baseline"]
    assert (result["gap"], result["score_batch_stats"]) == (0, result["score"])
    assert result["frozen_at"] == 0.8 * result["steps"]
    assert 0 < result["mean_tid"] < 1
    assert [tid is None for tid in result["curves"]["mean_tid"]] == [False] * 16 + [True] * 4

    file = tmp_path / "given"
    if task == "image":
        file.mkdir()
        for index, picture in enumerate(pictures := toy_examples("image", 5)):
            Image.fromarray(picture.pixels).save(file / f"{index}.png")
        expected = [f"{index}.png\t{picture.label}" for index, picture in enumerate(pictures)]
    else:
        file.write_text("".join(f"{line}\n" for line in given))
    assert list(load_trained(tmp_path).predict(file, pytest.fail)) == expected


@pytest.mark.parametrize("norm", NORM_NAMES)
def test_every_norm_trains_and_reports_what_it_has(norm):
    result = train("tag", norm=norm, steps=4, recalibrate=True, conditioning=True)
    json.dumps(result, allow_nan=False)
    assert result["status"] == "done"
    assert (result["score_batch_stats"] is None) == (norm in ("ln", "rms", "dyt"))
    assert len(result["layers"]) == (4 if norm in ("bn", "rbn", "balanced", "brn") else 0)
    assert ("score_recalibrated" in result) == (norm in ("bn", "rbn", "brn"))
    assert len(result["conditioning"]) == 4


def test_translation_has_perplexity_beside_bleu_and_a_gap_until_it_freezes():
    result = train("translate", ending="none", norm_scope="everywhere", beam=2, recalibrate=True)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert len({result[f"perplexity{kind}"] for kind in ("", "_batch_stats", "_recalibrated")}) == 3
    assert result["gap"] > 0
    assert result["frozen_at"] is None
    assert len(result["samples"]) == 5


def test_the_seed_decides_the_run():
    first, again, other = (train("classify", seed=seed, steps=5)["loss"] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("task", "overrides", "stop"),
    [
        ("tag", {"norm": "balanced"}, 13),
        ("tag", {"norm": "balanced", "average": 4}, 39),
        ("translate", {"norm": "rbn", "dropout": 0.1}, 21),
        ("image", {"norm": "mabn", "augment": True}, 21),
    ],
)
def test_an_interrupted_run_ends_as_one_left_alone(task, overrides, stop, steps_taken, tmp_path):
    overrides |= {"steps": 40, "checkpoint_seconds": 0}
    alone = train(task, tmp_path / "alone", **overrides)
    steps_taken.stop = stop
    with pytest.raises(KeyboardInterrupt):
        train(task, tmp_path / "resumed", **overrides)
    steps_taken.clear()
    resumed = train(task, tmp_path / "resumed", **overrides)

    assert steps_taken[0] == stop - 1
    assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "alone"), rtol=0, atol=0)
    assert resumed | {"seconds": 0} == alone | {"seconds": 0}
    assert not (tmp_path / "resumed/checkpoint.pt").exists()


def test_a_foreign_or_damaged_checkpoint_is_refused(steps_taken, tmp_path):
    steps_taken.stop = 2
    with pytest.raises(KeyboardInterrupt):
        train("tag", tmp_path, checkpoint_seconds=0)
    with pytest.raises(InputError, match="other data or settings"):
        train("tag", tmp_path, seed=1)
    checkpoint = tmp_path / "checkpoint.pt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"checkpoint\.pt (is cut short|cannot be read).*Delete it"):
        train("tag", tmp_path)


def test_averaging_gives_the_mean_of_the_last_checkpoints(steps_taken, tmp_path):
    shared = {"norm": "balanced", "checkpoint_seconds": 0}
    steps_taken.stop = 19
    with pytest.raises(KeyboardInterrupt):
        train("tag", tmp_path / "plain", **shared)
    before_last = torch.load(tmp_path / "plain/checkpoint.pt")["model"]
    train("tag", tmp_path / "plain", **shared)
    train("tag", tmp_path / "averaged", average=2, **shared)
    expected = {  # The counters, which hold the freeze, stay as they were.
        name: (last + before_last[name]) / 2 if last.is_floating_point() else last
        for name, last in weights(tmp_path / "plain").items()
    }
    assert_close(weights(tmp_path / "averaged"), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("norm", ["ln", "rbn"])
def test_a_diverged_run_is_recorded_and_leaves_no_model(norm, tmp_path):
    result = train("classify", tmp_path, norm=norm, learning_rate=1e30, checkpoint_seconds=0)
    assert (result["status"], result["score"]) == ("diverged", None)
    assert "learning_rate" in result["message"]
    json.dumps(result, allow_nan=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("spoiled_step", [30, 39], ids=["before the freeze", "last"])
def test_weights_that_fail_between_two_checks_count_as_diverged(spoiled_step, monkeypatch):
    step = Step.__call__

    def spoiling(self, index):
        step(self, index)
        if index == spoiled_step:
            self._parameters[0].detach().fill_(math.nan)

    monkeypatch.setattr(Step, "__call__", spoiling)
    assert train("tag", steps=40, recalibrate=True, conditioning=True)["status"] == "diverged"


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=needs_gpu)])
def test_mixed_precision_follows_full_precision(precision):
    runs = (train("translate", steps=10, device="auto", precision=each) for each in ("fp32", precision))
    full, mixed = (result["loss"] for result in runs)
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.1)


def test_the_paper_preset_for_translation_takes_steps(steps_taken):
    settings = settings_for("translate", "paper", norm="rbn", steps=2, batch_size=2, max_length=6)
    assert (settings.width, settings.layers, settings.decoder_layers, settings.beam) == (512, 6, 6, 5)
    dataset = split_examples("toy", "translate", toy_examples("translate", 10))
    result = run(prepare(dataset, settings), replace(settings, precision="fp32"))
    assert result["status"] == "done"
    assert result["parameters"] > 31_000_000
    assert steps_taken == [0, 1]


@needs_gpu
@pytest.mark.parametrize(
    ("task", "overrides"),
    [
        *((task, {}) for task in TASKS),
        *(("tag", {"norm": norm, "placement": "pre"}) for norm in NORM_NAMES),
        ("tag", {"batch_size": 1}),
        ("classify", {"batch_size": 256}),  # Enough tokens for the embedding's other backward kernel.
        ("image", {"augment": True}),
        ("translate", {"norm_scope": "everywhere", "precision": "bf16", "beam": 3, "average": 2}),
    ],
)
def test_graphed_and_ungraphed_training_agree(task, overrides, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    overrides |= {"device": "auto", "steps": 40, "learning_rate": 2e-3}
    eager = train(task, cuda_graphs=False, **overrides)
    assert not replays
    graphed = train(task, **overrides)
    assert len(replays) > 30
    assert graphed["status"] == "done"
    tolerance = 2e-2 if "precision" in overrides else 2e-3
    for name, curve in eager["curves"].items():
        assert graphed["curves"][name] == pytest.approx(curve, rel=tolerance), name
    assert graphed["loss"] == pytest.approx(eager["loss"], rel=tolerance)


@needs_gpu
@pytest.mark.parametrize("task", TASKS)
def test_a_gpu_trains_as_the_cpu_does_and_resumes(task, steps_taken, tmp_path):
    overrides = {"dropout": 0, "token_dropout": 0, "learning_rate": 2e-3, "checkpoint_seconds": 0}
    on_cpu = train(task, **overrides)
    steps_taken.stop = 10
    with pytest.raises(KeyboardInterrupt):
        train(task, tmp_path, device="auto", **overrides)
    on_gpu = train(task, tmp_path, device="auto", **overrides)
    assert on_gpu["device"] != "cpu"
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], rel=1e-2)
