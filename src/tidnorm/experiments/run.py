"""One run: build a model, train it, measure it and save it."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tidnorm._core.errors import TidnormError
from tidnorm._core.progress import progress_bar
from tidnorm.experiments import processes
from tidnorm.experiments.loop import Training
from tidnorm.experiments.measures import measure
from tidnorm.experiments.results import CHECKPOINT
from tidnorm.experiments.schedule import in_steps
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks import Prepared
from tidnorm.experiments.trained import save_trained

# Not cuDNN's attention, which builds a plan for every new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MEASURED = ["score", "valid_score", "loss", "valid_loss", "score_batch_stats", "mean_tid", "var_tid", "gap"]
_MEASURED_FOR_TRANSLATION = ["perplexity", "valid_perplexity", "perplexity_batch_stats"]


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError)
        if not (on_gpu or "DefaultCPUAllocator" in str(error)):  # The CPU's failure has no class of its own.
            raise
        raise TidnormError(
            f"The {'GPU' if on_gpu else 'machine'} is out of memory. "
            "Lower the settings batch_size, batch_tokens or width."
        ) from error


@_memory_explained()
def run(
    prepared: Prepared, settings: Settings, folder: Path | None = None, *, progress: bool = False
) -> dict[str, Any]:
    """Train and measure one model, and return its entry of results.json.

    With a folder, the run resumes from its checkpoint there, and leaves its model there unless
    `save_model` is off. A run that diverges returns too, with that status and no scores.
    """
    accelerator = processes.start(settings)
    device = accelerator.device
    task = prepared.task_for(in_steps(settings, prepared.train))
    steps = task.settings.total_steps
    torch.manual_seed(settings.seed)
    model = task.build_model().to(device)
    train = prepared.train.to(device)
    valid, test = prepared.valid.to(device), prepared.test and prepared.test.to(device)
    identity = json.dumps([prepared.digest, settings.identity])
    training = Training(model, task, train, valid.examples, accelerator, folder, identity)

    title = f"{settings.norm}, seed {settings.seed}"
    with (
        sdpa_kernel(_ATTENTION),
        progress_bar(title, steps, progress and accelerator.is_main_process) as on_step,
    ):
        record = training.run(on_step)
        trained = time.perf_counter()
        measured = None if record.diverged else measure(model, task, train, valid, test)
    if record.before_freeze and measured:
        measured |= record.before_freeze | {"gap": measured["gap"]}

    result: dict[str, Any] = {
        "norm": settings.norm,
        "placement": settings.placement,
        "seed": settings.seed,
        "status": "done" if measured else "diverged",
        "metric": task.metric,
        "higher_is_better": task.metric != "perplexity",
        "split": "test" if test else "valid",
        **dict.fromkeys(_MEASURED + (_MEASURED_FOR_TRANSLATION if settings.task == "translate" else [])),
        **prepared.baseline,
        "layers": {},
        "samples": [],
        **(measured or {"message": _failure(record.step, record.diverged)}),
        "frozen_at": record.frozen_at,
        "curves": record.curves,
        "steps": steps,
        "seconds": record.seconds + time.perf_counter() - trained,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processes": accelerator.num_processes,
        "settings": asdict(settings),
    }

    def finish(folder: Path) -> None:
        if settings.save_model and measured:
            save_trained(model, task, folder)
        (folder / CHECKPOINT).unlink(missing_ok=True)

    if folder is not None:
        processes.on_main(accelerator, lambda: finish(folder))
    return json.loads(json.dumps(result), parse_constant=lambda _: None)  # NaN and infinity are not JSON.


def _failure(step: int, in_training: bool) -> str:
    if in_training:
        return f"The training loss was no longer finite by step {step}. Lower learning_rate."
    return "The loss is not finite in eval mode. Lower learning_rate, or raise batch_size."
