"""A trained model's folder: what `tidnorm.save` writes, the task's settings and labels, and the tokenizer."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from tidnorm.diagnostics.outputs import centred
from tidnorm.errors import InputError
from tidnorm.experiments.docstrings import docstring_dataset
from tidnorm.experiments.examples import Batch, model_inputs
from tidnorm.experiments.losses import cross_entropy
from tidnorm.experiments.readers import read_dataset
from tidnorm.experiments.readers.text import some
from tidnorm.experiments.schedule import first_batches
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks import TASKS
from tidnorm.experiments.tasks.base import Task, label_count, scoring
from tidnorm.surgery.storage import load, save

_TASK, _TOKENIZER = "task.json", "tokenizer.json"
_VERSION = 1


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    task: Task

    def example(self) -> Batch:
        """Keyword arguments for the model, with padding, to fold or export it with."""
        examples = self.task.encode(self.task.example_items(), lambda note: None)
        rows = torch.arange(len(examples))
        return model_inputs(examples.take(rows, examples.longest(rows.numpy())))

    def diagnosis_inputs(
        self, data: Path | None, limit: int, report: Callable[[str], None], **reading: Any
    ) -> dict[str, Any]:
        """The arguments of `diagnose`, with batches drawn as in training from `data` or the built-in data."""
        settings = self.task.settings
        if data is not None:
            dataset = read_dataset(data, settings.task, image_size=settings.image_size, **reading)
        elif settings.task == "tag":
            dataset = docstring_dataset()
        else:
            raise InputError(f"The built-in data is for tagging, not for {settings.task}. Pass a DATA path.")
        for note in dataset.notes:
            report(note)
        if unknown := sorted(set(dataset.labels) - set(self.task.labels)):
            report(f"The model does not know the labels {some(unknown)}, so no loss is measured.")
        batches = first_batches(self.task.encode(dataset.train, report), settings, limit, torch.device("cpu"))
        loss = None if unknown else _mean_loss
        return {"model": self.model, "batches": batches, "loss_fn": loss, "output_fn": centred}

    def predict(
        self, items: Iterable[Any], report: Callable[[str], None], at_once: int = 2048
    ) -> Iterator[str]:
        """A line for each line of text, or for each name and picture. A blank line stays blank."""
        items = iter(items)
        while chunk := list(islice(items, at_once)):
            given = [item for item in chunk if item]
            with scoring(self.model):
                outputs = iter(self.task.predict(self.model, given, report) if given else ())
            yield from (next(outputs) if item else "" for item in chunk)


def _mean_loss(logits: Tensor, batch: Batch) -> Tensor:
    return cross_entropy(logits, batch["labels"])[0] / label_count(batch)


def is_trained(folder: str | os.PathLike[str]) -> bool:
    return Path(folder, _TASK).is_file()


def save_trained(model: nn.Module, task: Task, folder: Path) -> None:
    described = {"settings": asdict(task.settings), "labels": task.labels, "spans": task.spans}
    files = {_TASK: json.dumps({"version": _VERSION, **described}, indent=1)}
    if task.tokenizer is not None:
        files[_TOKENIZER] = task.tokenizer.to_str()
    save(model, folder, files=files)


def load_trained(folder: str | os.PathLike[str]) -> Trained:
    """The model in eval mode on the CPU, with its task."""
    task = _read_task(Path(folder))
    with torch.random.fork_rng([]):
        model = task.build_model()
    return Trained(load(folder, model=model), task)


def _read_task(folder: Path) -> Task:
    path = folder / _TASK
    try:
        described = json.loads(path.read_bytes())
        is_newer = described["version"] > _VERSION
        if not is_newer:
            settings = Settings(**described["settings"])
            labels, spans = described["labels"], described["spans"]
            path = folder / _TOKENIZER
            tokenizer = None if settings.task == "image" else Tokenizer.from_buffer(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Copy the model's whole folder.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again, or train the model again.") from error
    if is_newer:
        raise InputError(f"{path} was written by a newer tidnorm. Upgrade to open it.")
    return TASKS[settings.task](settings, tokenizer, labels, spans)
