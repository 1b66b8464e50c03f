"""What language modelling and translation share: a loss on the next token, and its perplexity."""

import math
from typing import Any

import torch
from torch import Tensor

from tidnorm.experiments.examples import Batch, Examples, model_inputs
from tidnorm.experiments.losses import head_cross_entropy
from tidnorm.experiments.tasks.base import Task


class Writing(Task):
    def loss(self, model: Any, batch: Batch, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        return head_cross_entropy(model.hidden(**model_inputs(batch)), model.head, batch["labels"], smoothing)

    def unigram_perplexity(self, train: Examples, held_out: Examples) -> float:
        """The perplexity of guessing each token by its frequency, with one added to every count."""
        seen, asked = (examples.sequences[-1].columns["labels"][1:] for examples in (train, held_out))
        counts = torch.bincount(seen, minlength=self.tokens.get_vocab_size()).double() + 1
        return perplexity(-float((counts / counts.sum()).log()[asked].mean()))


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
