"""What is measured on a trained model: its scores, the gap, TID and conditioning."""

import math
from copy import deepcopy
from typing import Any

from torch import nn

from tidnorm._core.isolation import isolated
from tidnorm._core.models import device_of
from tidnorm._core.outputs import centred
from tidnorm.diagnose.conditioning import conditioning
from tidnorm.diagnose.diagnosing import diagnose
from tidnorm.experiments.examples import Batch, Examples, masks_of, model_inputs
from tidnorm.experiments.schedule import as_in_training, first_batches, in_bulk
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks.base import Evaluation, Split, Task
from tidnorm.experiments.tasks.writing import perplexity
from tidnorm.layers import BatchNorm, batch_statistics, recalibrate

_PROBED_BATCHES = 32
_RECALIBRATING_BATCHES = 200
_SAMPLE_TRANSLATIONS = 5


def discrepancies(model: nn.Module, train: Examples, settings: Settings) -> dict[str, Any]:
    """TID and the gap on training batches, with dropout off."""
    batches = _training_inputs(model, train, settings, _PROBED_BATCHES)
    found = diagnose(model, batches, output_fn=centred, experiments=False, mask=masks_of)
    layers = {
        name: {"mean_tid": layer.mean_tid, "var_tid": layer.var_tid}
        for name, layer in found.layers.items()
        if layer.mean_tid is not None
    }
    return {"mean_tid": found.mean_tid, "var_tid": found.var_tid, "gap": found.gap, "layers": layers}


def measure(
    model: nn.Module, task: Task, train: Examples, valid: Split, test: Split | None
) -> dict[str, Any] | None:
    """The measured part of a run's results, or None if the model's output is not finite."""
    settings, reported = task.settings, test or valid

    def evaluate(model: nn.Module, split: Split) -> Evaluation:
        return task.evaluate(model, split, in_bulk(split.examples, settings, device_of(model)), isolated)

    def scores(evaluation: Evaluation, key: str) -> dict[str, float]:
        beside = {"perplexity": perplexity(evaluation.loss)} if settings.task == "translate" else {}
        return {key.format(name): value for name, value in {"score": evaluation.score, **beside}.items()}

    on_valid = evaluate(model, valid)
    on_reported = evaluate(model, test) if test else on_valid
    if not math.isfinite(on_reported.loss + on_reported.score):
        return None
    results: dict[str, Any] = {"loss": on_reported.loss, "valid_loss": on_valid.loss}
    results |= scores(on_reported, "{}") | scores(on_valid, "valid_{}")
    if settings.task == "translate":
        shown = zip(reported.answers[:_SAMPLE_TRANSLATIONS], on_reported.outputs, strict=False)
        results["samples"] = [
            {"input": pair.source, "reference": pair.target, "output": output} for pair, output in shown
        ]

    if settings.norm not in ("ln", "rms", "dyt") and settings.norm_layers != 0:
        layers = [layer for layer in model.modules() if isinstance(layer, BatchNorm)]
        frozen = bool(layers) and all(layer.frozen for layer in layers)
        if frozen:  # Training and eval mode are one function.
            on_batches = on_reported
        else:
            groups = as_in_training(reported.examples, settings)
            on_batches = task.evaluate(model, reported, groups, batch_statistics)
        results |= scores(on_batches, "{}_batch_stats") | discrepancies(model, train, settings)
        if settings.recalibrate and not frozen:
            copy = deepcopy(model)
            recalibrate(copy, _training_inputs(model, train, settings, _RECALIBRATING_BATCHES))
            results |= scores(evaluate(copy, reported), "{}_recalibrated")
    if settings.conditioning:
        found = conditioning(model, _training_inputs(model, train, settings, _PROBED_BATCHES), masks_of)
        results["conditioning"] = {name: layer._asdict() for name, layer in found.items()}
    return results


def _training_inputs(model: nn.Module, train: Examples, settings: Settings, count: int) -> list[Batch]:
    return [model_inputs(batch) for batch in first_batches(train, settings, count, device_of(model))]
