"""Translation with a joint byte-pair vocabulary, scored by sacreBLEU with perplexity beside it."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from torch import Tensor

from tidnorm._core.isolation import isolated
from tidnorm._core.models import device_of
from tidnorm.experiments.decoding import beam_search
from tidnorm.experiments.examples import Examples, Rows, Sequences
from tidnorm.experiments.models import Translator
from tidnorm.experiments.schedule import batches_of, in_bulk
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks.base import Evaluation, Mode, Split, in_order
from tidnorm.experiments.tasks.writing import Writing
from tidnorm.experiments.vocabulary import END, UNSPACED, joined, subword_tokenizer, truncated_ids
from tidnorm.formats import Dataset, Pair

_HYPOTHESES_AT_ONCE = {"cpu": 256, "cuda": 4096}


class Translate(Writing):
    baseline_name = "copying the source"

    @property
    def metric(self) -> str:
        return "BLEU"

    @staticmethod
    def learn_tokenizer(train: list[Pair], settings: Settings) -> Tokenizer:
        return subword_tokenizer(
            [pair.source for pair in train] + [pair.target for pair in train],
            settings.vocab_size,
            normalizer=normalizers.NFC(),
            pre_tokenizer=pre_tokenizers.Sequence(
                [pre_tokenizers.Metaspace(), pre_tokenizers.Split(Regex(r"▁?\p{P}"), "isolated")]
            ),
            decoder=decoders.Metaspace(),
        )

    def encode(self, items: list[Pair], report: Callable[[str], None]) -> Examples:
        sources, targets = (
            truncated_ids(self.tokens, texts, self.settings.max_length, report, noun)
            for noun, texts in zip(("sources", "targets"), zip(*items, strict=True), strict=True)
        )
        source = Sequences.of([len(text) + 1 for text in sources], tokens=joined(sources))
        labels = joined(targets)
        lengths = [len(text) + 1 for text in targets]
        # Each sentence starts from the END of the one before it.
        target = Sequences.of(lengths, "target_mask", target=np.roll(labels, 1), labels=labels)
        return Examples.of(source, target)

    def answers(self, items: list[Pair]) -> list[Pair]:
        return items

    def score(self, outputs: Sequence[str], answers: list[Pair]) -> float:
        from sacrebleu.metrics import BLEU

        references = [pair.target for pair in answers]
        sample = "".join(references[:100])
        unspaced = len(re.findall(UNSPACED, sample)) > len(sample) / 3
        bleu = BLEU(tokenize="char" if unspaced else "13a", force=True)
        return bleu.corpus_score(outputs, [references]).score

    def evaluate(self, model: Translator, split: Split, groups: list[Rows], mode: Mode) -> Evaluation:
        with mode(model):
            loss = self.mean_loss(model, batches_of(split.examples, groups, device_of(model)))
        outputs = self._translate(model, split.examples, groups, mode)
        return Evaluation(self.score(outputs, split.answers), loss, outputs)

    def baseline(self, dataset: Dataset, train: Examples, split: Split) -> dict[str, float]:
        return {
            "baseline": self.score([pair.source for pair in split.answers], split.answers),
            "baseline_perplexity": self.unigram_perplexity(train, split.examples),
        }

    def predict(self, model: Translator, items: list[str], report: Callable[[str], None]) -> list[str]:
        device = device_of(model)
        examples = self.encode([Pair(text, "") for text in items], report).to(device)
        return self._translate(model, examples, in_bulk(examples, self.settings, device), isolated)

    def example_items(self) -> list[Pair]:
        texts = self.example_texts()
        return [Pair(f"{text} {text}", target) for text, target in zip(texts, texts[::-1], strict=True)]

    def _translate(self, model: Translator, examples: Examples, groups: list[Rows], mode: Mode) -> list[str]:
        """Only the encoder runs in `mode`: a decoder that writes token by token has no batch to measure."""
        device, width = device_of(model), self.settings.beam
        groups = sorted(groups, key=lambda group: examples.longest(group)[0])
        with mode(model):
            batches = batches_of(examples, groups, device)
            parts = [(model.encode(batch["tokens"], batch["mask"]), batch["mask"]) for batch in batches]
        ids: list[list[int]] = []
        with isolated(model):
            for memory, mask in _rebatched(parts, max(1, _HYPOTHESES_AT_ONCE[device.type] // width)):
                start = torch.full((len(mask), 1), END, device=device)
                limits = (2 * mask.sum(1) + 8).clamp(max=self.settings.max_length)
                ids += beam_search(model, start, limits, width, memory=memory, memory_mask=mask)
        return in_order(groups, self.tokens.decode_batch(ids))


def _rebatched(parts: list[tuple[Tensor, Tensor]], rows: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Join encoded batches, which come shortest first, into batches of about `rows` for the decoder."""
    waiting, count = [], 0
    for index, (memory, mask) in enumerate(parts, 1):
        waiting.append((memory, mask))
        count += len(mask)
        if count >= rows or index == len(parts):
            length = mask.shape[1]
            yield (
                torch.cat([F.pad(memory, (0, 0, 0, length - memory.shape[1])) for memory, _ in waiting]),
                torch.cat([F.pad(mask, (0, length - mask.shape[1])) for _, mask in waiting]),
            )
            waiting, count = [], 0
