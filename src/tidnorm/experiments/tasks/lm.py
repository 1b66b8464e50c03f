"""Causal language modelling on words, scored by perplexity."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, pre_tokenizers

from tidnorm._core.errors import InputError
from tidnorm._core.models import device_of
from tidnorm.experiments.decoding import beam_search
from tidnorm.experiments.examples import Examples, Rows, Sequences, windows
from tidnorm.experiments.schedule import batches_of
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks.base import Evaluation, Mode, Split
from tidnorm.experiments.tasks.writing import Writing, perplexity
from tidnorm.experiments.vocabulary import END, SPECIALS, UNKNOWN, UNSPACED, joined, token_ids, word_tokenizer
from tidnorm.formats import Dataset

# Tokens even without spaces around them. Full stops stay, as in the abbreviations of tokenised corpora.
_SEPARATE = f'{UNSPACED}|[,;:!?"()]'


class LanguageModelling(Writing):
    baseline_name = "guessing by word frequency"

    @property
    def metric(self) -> str:
        return "perplexity"

    @staticmethod
    def learn_tokenizer(train: list[str], settings: Settings) -> Tokenizer:
        splitter = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(Regex(_SEPARATE), "isolated")]
        )
        counts: Counter[str] = Counter()
        for chunk, count in Counter(chunk for line in train for chunk in line.split()).items():
            for word, _ in splitter.pre_tokenize_str(chunk):
                counts[word] += count
        # The unknown token must occur in training; corpora such as the Penn Treebank bring their own.
        tokenizer = word_tokenizer(counts, settings.vocab_size, 1 if SPECIALS[UNKNOWN] in counts else 2)
        if tokenizer.get_vocab_size() == len(SPECIALS):
            raise InputError("No word occurs twice in the training text. Add more text, or check --task.")
        tokenizer.pre_tokenizer = splitter
        return tokenizer

    def encode(self, items: list[str], report: Callable[[str], None]) -> Examples:
        labels = joined(token_ids(self.tokens, items))
        if unknown := np.mean(labels == UNKNOWN):
            report(f"{unknown:.1%} of the tokens count as {SPECIALS[UNKNOWN]}.")
        lengths = windows(len(labels), self.settings.max_length)
        return Examples.of(Sequences.of(lengths, tokens=np.roll(labels, 1), labels=labels))

    def answers(self, items: list[str]) -> list[Any]:
        return []

    def evaluate(self, model: Any, split: Split, groups: list[Rows], mode: Mode) -> Evaluation:
        with mode(model):
            loss = self.mean_loss(model, batches_of(split.examples, groups, device_of(model)))
        return Evaluation(perplexity(loss), loss)

    def baseline(self, dataset: Dataset, train: Examples, split: Split) -> dict[str, float]:
        return {"baseline": self.unigram_perplexity(train, split.examples)}

    def predict(self, model: Any, items: list[str], report: Callable[[str], None]) -> list[str]:
        """Each line, continued to the end of the line or of the window that the model was trained on."""
        window, device = self.settings.max_length, device_of(model)
        prompts = [[END, *ids][-(window // 2) :] for ids in token_ids(self.tokens, items)]
        by_length = defaultdict(list)
        for index, prompt in enumerate(prompts):
            by_length[len(prompt)].append(index)
        lines = list(items)
        for length, indices in by_length.items():
            prefix = torch.tensor([prompts[index] for index in indices], device=device)
            limits = prefix.new_full((len(indices),), window - length)
            for index, ids in zip(
                indices, beam_search(model, prefix, limits, self.settings.beam), strict=True
            ):
                written = f" {self.tokens.decode(ids)}".rstrip()
                lines[index] += re.sub(f" (?={UNSPACED})", "", written)
        return lines

    def example_items(self) -> list[str]:
        # Enough for two windows and a short third.
        word = self.example_texts()[0].split()[0]
        return [*self.example_texts(), " ".join([word] * 2 * self.settings.max_length)]
