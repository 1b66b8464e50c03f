"""Tagging, scored by span F1, or by accuracy where the tags mark no spans."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor

from tidnorm.experiments.examples import Examples, Rows, Sequences, windows
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks.base import Split, Task, in_order
from tidnorm.experiments.vocabulary import UNKNOWN, word_tokenizer
from tidnorm.formats import Dataset, Tagged, docstrings

_WORD = "word:"
_WORD_OR_MARK = re.compile(r"""[^"(\[.,;:!?)\]](?:.*[^.,;:!?")\]])?|.""")


def _features(word: str) -> tuple[str, ...]:
    """The word, and what still tells something about one that was never seen: its ends and its shape."""
    lower = re.sub(r"\d", "0", word.lower())
    shape = "".join("X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else c for c in word)
    shape = re.sub(r"(.)\1{2,}", r"\1\1", shape)
    return _WORD + lower, f"start:{lower[:3]}", f"end:{lower[-3:]}", f"shape:{shape}"


class Tag(Task):
    baseline_name = "each word's commonest tag"

    @property
    def metric(self) -> str:
        return "F1" if self.spans else "accuracy"

    @staticmethod
    def learn_tokenizer(train: list[Tagged], settings: Settings) -> Tokenizer:
        counts: Counter[str] = Counter()
        for word, count in Counter(chain.from_iterable(item.words for item in train)).items():
            for feature in _features(word):
                counts[feature] += count
        return word_tokenizer(counts, settings.vocab_size, min_count=2)

    def encode(self, items: list[Tagged], report: Callable[[str], None]) -> Examples:
        limit = self.settings.max_length
        if long := sum(len(item.words) > limit for item in items):
            report(
                f"{long:,} of {len(items):,} sentences pass max_length ({limit}) and are tagged in pieces."
            )
        distinct: dict[str, int] = {}
        words = [distinct.setdefault(word, len(distinct)) for item in items for word in item.words]
        table = [[self.tokens.token_to_id(name) or UNKNOWN for name in _features(word)] for word in distinct]
        lengths = [length for item in items for length in windows(len(item.words), limit)]
        labels = self.label_ids([tag for item in items for tag in item.tags])
        return Examples.of(Sequences.of(lengths, tokens=np.array(table)[words], labels=labels))

    def answers(self, items: list[Tagged]) -> list[list[str]]:
        return [item.tags for item in items]

    def outputs(self, examples: Examples, groups: list[Rows], choices: Sequence[Tensor]) -> list[str]:
        """One tag for each word of all the sentences."""
        batches = (
            choice.view(len(group), -1).tolist() for group, choice in zip(groups, choices, strict=True)
        )
        padded = in_order(groups, list(chain.from_iterable(batches)))
        lengths = examples.lengths[:, 0].tolist()
        return [self.labels[tag] for row, size in zip(padded, lengths, strict=True) for tag in row[:size]]

    def score(self, outputs: Sequence[str], answers: list[list[str]]) -> float:
        if not self.spans:
            return super().score(outputs, list(chain.from_iterable(answers)))
        from seqscore.scoring import score_label_sequences

        tags = iter(outputs)
        sentences = [list(islice(tags, len(answer))) for answer in answers]
        return 100 * score_label_sequences(sentences, answers, "BIO", repair="conlleval")[0].f1

    def baseline(self, dataset: Dataset, train: Examples, split: Split) -> dict[str, float]:
        seen: defaultdict[str, Counter[str]] = defaultdict(Counter)
        overall: Counter[str] = Counter()
        pairs = Counter(chain.from_iterable(zip(*item, strict=True) for item in dataset.train))
        for (word, tag), count in pairs.items():
            seen[word][tag] = count
            overall[tag] += count
        words = [word for item in dataset.test or dataset.valid for word in item.words]
        commonest = {word: seen.get(word, overall).most_common(1)[0][0] for word in set(words)}
        return {"baseline": self.score([commonest[word] for word in words], split.answers)}

    def predict(self, model: Any, items: list[str], report: Callable[[str], None]) -> list[str]:
        restoring = set(self.labels) <= docstrings.TAGS and len(self.labels) > 1
        sentences = [docstrings.tagged(line).words for line in items] if restoring else self._words(items)
        if not any(sentences):
            return [""] * len(items)
        examples = self.encode([Tagged(words, [""] * len(words)) for words in sentences], report)
        tags = iter(self.choose(model, examples))
        show = docstrings.restored if restoring else "{}/{}".format
        return [" ".join(show(word, next(tags)) for word in words) for words in sentences]

    def example_items(self) -> list[Tagged]:
        known = self._known_words() or ["a"]
        sentences = [(known * length)[:length] for length in (7, 5, 3)]
        return [Tagged(words, [""] * len(words)) for words in sentences]

    def _known_words(self) -> list[str]:
        vocabulary = self.tokens.get_vocab()
        names = sorted(vocabulary, key=vocabulary.__getitem__)
        return [name.removeprefix(_WORD) for name in names if name.startswith(_WORD)]

    def _words(self, lines: list[str]) -> list[list[str]]:
        """Cut lines as the training data was: into characters, or into words and the marks around them."""
        known = set(self._known_words())
        if known and all(len(word) == 1 for word in known):
            return [list("".join(line.split())) for line in lines]

        def pieces(chunk: str) -> list[str]:
            whole = _features(chunk)[0].removeprefix(_WORD) in known
            return [chunk] if whole else _WORD_OR_MARK.findall(chunk)

        return [[word for chunk in line.split() for word in pieces(chunk)] for line in lines]
