"""The five tasks, and the tokenised data that runs on one dataset share."""

from dataclasses import dataclass, replace

from tidnorm._core.errors import InputError
from tidnorm.experiments.examples import Examples
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks.base import Split, Task
from tidnorm.experiments.tasks.classify import Classify
from tidnorm.experiments.tasks.image import Image
from tidnorm.experiments.tasks.lm import LanguageModelling
from tidnorm.experiments.tasks.tag import Tag
from tidnorm.experiments.tasks.translate import Translate
from tidnorm.formats import Dataset

TASKS: dict[str, type[Task]] = {
    "tag": Tag,
    "classify": Classify,
    "lm": LanguageModelling,
    "translate": Translate,
    "image": Image,
}


@dataclass(frozen=True)
class Prepared:
    task: Task
    train: Examples
    valid: Split
    test: Split | None
    baseline: dict[str, float]
    notes: list[str]
    digest: str

    def task_for(self, settings: Settings) -> Task:
        if settings.data_key != self.task.settings.data_key:
            raise InputError(
                "The data was prepared for another task, vocabulary or length. Prepare it again."
            )
        return replace(self.task, settings=settings)


def prepare(dataset: Dataset, settings: Settings) -> Prepared:
    """Tokenise a dataset for every run whose settings have the same `data_key`."""
    if dataset.task != settings.task:
        raise InputError(
            f"{dataset.name} was read for {dataset.task}, but the settings are for {settings.task}."
        )
    kind = TASKS[settings.task]
    task = kind(settings, kind.learn_tokenizer(dataset.train, settings), dataset.labels, dataset.spans)
    notes = list(dataset.notes)

    def encode(name: str) -> Examples:
        return task.encode(getattr(dataset, name), lambda note: notes.append(f"In {name}, {note}"))

    train = encode("train")
    valid = Split(encode("valid"), task.answers(dataset.valid))
    test = Split(encode("test"), task.answers(dataset.test)) if dataset.test else None
    digest = "-".join(part.digest()[:16] for part in (train, valid.examples, (test or valid).examples))
    return Prepared(task, train, valid, test, task.baseline(dataset, train, test or valid), notes, digest)
