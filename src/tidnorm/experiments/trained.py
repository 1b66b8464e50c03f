"""A trained model's folder: what `tidnorm.save` writes, the task's settings and labels, and the tokenizer."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from tidnorm._core.errors import InputError
from tidnorm._core.files import reading, versioned
from tidnorm._core.isolation import isolated
from tidnorm._core.outputs import centred
from tidnorm.experiments.examples import Batch, masks_of, model_inputs
from tidnorm.experiments.losses import cross_entropy
from tidnorm.experiments.readers import read_dataset
from tidnorm.experiments.schedule import first_batches
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks import TASKS
from tidnorm.experiments.tasks.base import Task, label_count
from tidnorm.formats import read_lines, read_pictures
from tidnorm.formats.docstrings import docstring_dataset
from tidnorm.formats.text import some
from tidnorm.storage import load, save

_TASK, _TOKENIZER = "task.json", "tokenizer.json"
_VERSION = 1


@dataclass(frozen=True)
class Trained:
    model: nn.Module
    task: Task

    def export_inputs(self) -> tuple[nn.Module, Batch]:
        """The model, and keyword arguments with padding to fold or export it with."""
        examples = self.task.encode(self.task.example_items(), lambda note: None)
        rows = torch.arange(len(examples))
        return self.model, model_inputs(examples.take(rows, examples.longest(rows.numpy())))

    def diagnosis_inputs(
        self, data: Path | None, limit: int, report: Callable[[str], None], **options: Any
    ) -> dict[str, Any]:
        """The arguments of `diagnose`, with batches drawn as in training from `data` or the built-in data."""
        settings = self.task.settings
        if data is not None:
            dataset = read_dataset(data, settings.task, image_size=settings.image_size, **options)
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
        return {
            "model": self.model,
            "batches": batches,
            "loss_fn": loss,
            "output_fn": centred,
            "mask": masks_of,
        }

    def predict(self, file: Path | None, report: Callable[[str], None]) -> Iterator[str]:
        """A line for each line of text, or for each picture. A blank line stays blank."""
        settings = self.task.settings
        if settings.task == "image" and file is None:
            raise InputError("This model classifies pictures. Pass a picture, a folder or a tar as FILE.")
        items: Iterator[Any] = iter(
            read_pictures(file, settings.image_size)
            if file and settings.task == "image"
            else read_lines(file)
        )
        at_once = 1 if file is None and sys.stdin.isatty() else 2048
        while chunk := list(islice(items, at_once)):
            given = [item for item in chunk if item]
            with isolated(self.model):
                outputs = iter(self.task.predict(self.model, given, report) if given else ())
            yield from (next(outputs) if item else "" for item in chunk)


def _mean_loss(logits: Tensor, batch: Batch) -> Tensor:
    return cross_entropy(logits, batch["labels"])[0] / label_count(batch)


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
    way_out = "Copy the model's whole folder again, or train the model again."
    with reading(folder / _TASK, way_out):
        described = versioned(json.loads((folder / _TASK).read_bytes()), _VERSION, folder / _TASK)
        settings, labels, spans = Settings(**described["settings"]), described["labels"], described["spans"]
    with reading(folder / _TOKENIZER, way_out):
        tokenizer = (
            None if settings.task == "image" else Tokenizer.from_buffer((folder / _TOKENIZER).read_bytes())
        )
    return TASKS[settings.task](settings, tokenizer, labels, spans)
