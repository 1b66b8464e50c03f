"""Text classification, scored by accuracy."""

from collections.abc import Callable
from typing import Any

import torch
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from tidnorm.experiments.examples import Examples, Sequences
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks.base import Task
from tidnorm.experiments.vocabulary import joined, subword_tokenizer, truncated_ids
from tidnorm.formats import Labelled


class Classify(Task):
    @staticmethod
    def learn_tokenizer(train: list[Labelled], settings: Settings) -> Tokenizer:
        return subword_tokenizer(
            [item.text for item in train],
            settings.vocab_size,
            normalizer=normalizers.BertNormalizer(strip_accents=False),  # Also spaces out Chinese characters.
            pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        )

    def encode(self, items: list[Labelled], report: Callable[[str], None]) -> Examples:
        texts = truncated_ids(self.tokens, [item.text for item in items], self.settings.max_length, report)
        tokens = Sequences.of([len(text) + 1 for text in texts], tokens=joined(texts))  # END: none is empty.
        return Examples.of(tokens, labels=torch.tensor(self.answers(items)))

    def predict(self, model: Any, items: list[str], report: Callable[[str], None]) -> list[str]:
        examples = self.encode([Labelled(text, "") for text in items], report)
        return [self.labels[choice] for choice in self.choose(model, examples)]

    def example_items(self) -> list[Labelled]:
        return [Labelled(text, "") for text in self.example_texts()]
