"""What a task gives the training loop. The defaults suit a model that picks one label for each prediction."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from tidnorm._core.models import device_of
from tidnorm.experiments.examples import IGNORED, Batch, Examples, Rows, model_inputs
from tidnorm.experiments.losses import cross_entropy
from tidnorm.experiments.models import build_model
from tidnorm.experiments.schedule import batches_of, in_bulk
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.vocabulary import END
from tidnorm.formats import Dataset

# Puts a model in the state to be scored in: plain eval mode, or eval mode on batch statistics.
Mode = Callable[[nn.Module], AbstractContextManager[Any]]


class Split(NamedTuple):
    """Held-out examples, and the right answers that `Task.score` compares outputs with."""

    examples: Examples
    answers: list[Any]

    def to(self, device: torch.device) -> "Split":
        return Split(self.examples.to(device), self.answers)


class Evaluation(NamedTuple):
    score: float
    loss: float
    outputs: Sequence[Any] = ()


@dataclass(frozen=True)
class Task(ABC):
    """A task's settings and what it learned from the training data before training: tokens and labels."""

    baseline_name: ClassVar[str] = "always the commonest class"

    settings: Settings
    tokenizer: Tokenizer | None = None
    labels: list[str] = field(default_factory=list)
    spans: bool = False

    @property
    def metric(self) -> str:
        return "accuracy"

    @property
    def tokens(self) -> Tokenizer:
        if self.tokenizer is None:
            raise TypeError(f"The {self.settings.task} task has no tokenizer.")
        return self.tokenizer

    @staticmethod
    def learn_tokenizer(train: list[Any], settings: Settings) -> Tokenizer | None:
        return None

    @abstractmethod
    def encode(self, items: list[Any], report: Callable[[str], None]) -> Examples:
        """Tokenise a reader's examples, and `report` whatever is cut."""

    @abstractmethod
    def predict(self, model: Any, items: list[Any], report: Callable[[str], None]) -> list[str]:
        """A line of output for each line of text, or each picture."""

    @abstractmethod
    def example_items(self) -> list[Any]:
        """Made-up examples of unequal length, to trace a model with."""

    def example_texts(self) -> list[str]:
        ids = cycle(range(END + 1, self.tokens.get_vocab_size()))
        return [self.tokens.decode(list(islice(ids, length))) for length in (7, 5, 3)]

    def build_model(self) -> nn.Module:
        vocab_size = self.tokenizer.get_vocab_size() if self.tokenizer else 0
        return build_model(self.settings, vocab_size, len(self.labels))

    def augment(self, batch: Batch) -> Batch:
        return batch

    def loss(self, model: Any, batch: Batch, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        """The smoothed and the plain cross-entropy, summed over the batch's labels."""
        return cross_entropy(model(**model_inputs(batch)), batch["labels"], smoothing)

    def mean_loss(self, model: nn.Module, batches: Iterator[Batch] | list[Batch]) -> float:
        sums = [torch.stack([self.loss(model, batch)[1], label_count(batch)]) for batch in batches]
        loss, count = torch.stack(sums).double().sum(0).tolist()
        return loss / count

    def answers(self, items: list[Any]) -> list[Any]:
        return self.label_ids([item.label for item in items])

    def score(self, outputs: Sequence[Any], answers: list[Any]) -> float:
        return 100 * float(np.mean(np.equal(outputs, answers)))

    def evaluate(self, model: Any, split: Split, groups: list[Rows], mode: Mode) -> Evaluation:
        """Score the model on the split, cut into these batches."""
        losses, counts, choices = [], [], []
        with mode(model):
            for batch in batches_of(split.examples, groups, device_of(model)):
                logits = model(**model_inputs(batch))
                losses.append(cross_entropy(logits, batch["labels"])[1])
                counts.append(label_count(batch))
                choices.append(logits.argmax(-1).flatten())
        loss = float(torch.stack(losses).double().sum() / torch.stack(counts).double().sum())
        chosen = torch.cat(choices).cpu().split([len(choice) for choice in choices])
        outputs = self.outputs(split.examples, groups, chosen)
        return Evaluation(self.score(outputs, split.answers), loss, outputs)

    def outputs(self, examples: Examples, groups: list[Rows], choices: Sequence[Tensor]) -> list[Any]:
        """The chosen labels in the examples' order, from each batch's flattened choices."""
        return in_order(groups, torch.cat(list(choices)).tolist())

    def choose(self, model: nn.Module, examples: Examples) -> list[Any]:
        """`outputs` for examples that have no labels."""
        device = device_of(model)
        groups = in_bulk(examples, self.settings, device)
        batches = batches_of(examples.to(device), groups, device)
        choices = [model(**model_inputs(batch)).argmax(-1).flatten().cpu() for batch in batches]
        return self.outputs(examples, groups, choices)

    def baseline(self, dataset: Dataset, train: Examples, split: Split) -> dict[str, float]:
        """What the trivial baseline scores on the split that is reported, by its key in a run's results."""
        ((commonest, _),) = Counter(self.answers(dataset.train)).most_common(1)
        return {"baseline": self.score([commonest] * len(split.answers), split.answers)}

    def label_ids(self, labels: Sequence[str]) -> list[int]:
        """A label that the model does not know, which only new data can hold, is left out of the loss."""
        ids = {label: index for index, label in enumerate(self.labels)}
        return [ids.get(label, IGNORED) for label in labels]


def label_count(batch: Batch) -> Tensor:
    return (batch["labels"] != IGNORED).sum(dtype=torch.float32)


def in_order(groups: list[Rows], outputs: list[Any]) -> list[Any]:
    """Outputs that came batch by batch, back in the order of their examples."""
    return [outputs[index] for index in np.concatenate(groups).argsort()]
