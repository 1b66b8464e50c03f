"""A line of output for each line of text, in the form that suits the model's head."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tidnorm._core.errors import InputError
from tidnorm._core.huggingface import tokens as sequences
from tidnorm._core.huggingface.models import is_causal, padding_id
from tidnorm.distill.tasks import spans
from tidnorm.integrations.transformers.loading import Pretrained
from tidnorm.integrations.transformers.text import PAIRS, as_read_by, encode

_LINES_AT_ONCE = 256
_BATCH_TOKENS = 2048
_NEW_TOKENS = 40

Head = Callable[[Pretrained, dict[str, Tensor]], list[str]]


def predict(pretrained: Pretrained, lines: Iterable[str], report: Callable[[str], None]) -> Iterator[str]:
    """A blank line gives a blank line. One that is too long is cut, and reported."""
    head = _head(pretrained)
    room = pretrained.max_length
    if is_causal(pretrained.model):
        room -= min(_NEW_TOKENS, room // 2)
        pretrained.processor.truncation_side = "left"  # A continuation follows the end.
    numbered = enumerate(lines, 1)
    while chunk := list(islice(numbered, _LINES_AT_ONCE)):
        rows = {
            number: row for number, line in chunk if (row := _encode(pretrained, line, number, room, report))
        }
        answers: dict[int, str] = {}
        for run in sequences.runs(rows.items(), lambda item: len(item[1]["input_ids"]), _BATCH_TOKENS):
            numbers, some = zip(*run, strict=True)
            batch = sequences.pad(some, padding_id(pretrained.model))
            with torch.no_grad():
                answers.update(zip(numbers, head(pretrained, batch), strict=True))
        yield from (answers.get(number, "") for number, _ in chunk)


def _encode(
    pretrained: Pretrained, line: str, number: int, room: int, report: Callable[[str], None]
) -> sequences.Tokens | None:
    if not line.strip():
        return None
    line = as_read_by(pretrained, number, line)
    if pretrained.needs_pairs and "\t" not in line:
        raise InputError(f"Line {number} is no pair, and the model reads pairs. {PAIRS}")
    row = encode(pretrained, line)
    if (length := len(row["input_ids"])) > room:
        report(f"line {number} has {length:,} tokens, and was cut to {room:,}.")
        row = encode(pretrained, line, room)
    return row if length else None


def no_format(model: Any) -> InputError:
    return InputError(
        f"predict has no output format for a {type(model).__name__}. Use tidnorm.load(folder) from Python."
    )


def _head(pretrained: Pretrained) -> Head:
    kind = type(pretrained.model).__name__
    if pretrained.model.can_generate():
        return _generate
    heads = {
        "SequenceClassification": _classify,
        "TokenClassification": _tag,
        "QuestionAnswering": _answer,
        "MaskedLM": _fill,
        "Model": _embed,
    }
    head = next((head for ending, head in heads.items() if kind.endswith(ending)), None)
    if head is None or (head is _embed and pretrained.model.config.is_encoder_decoder):
        raise no_format(pretrained.model)
    return head


def _classify(pretrained: Pretrained, batch: dict[str, Tensor]) -> list[str]:
    config = pretrained.model.config
    if config.pad_token_id is None:  # Such a decoder cannot find the end of a padded row.
        logits = torch.cat([pretrained.model(ids[None]).logits for ids in _unpadded(batch)])
    else:
        logits = pretrained.model(**batch).logits
    return labels_of(config, logits)


def labels_of(config: Any, logits: Tensor) -> list[str]:
    """The label and its probability, every label over one half, or a regression's values."""
    if config.problem_type == "multi_label_classification":
        return ["\t".join(config.id2label[i] for i in row.nonzero()[:, 0].tolist()) for row in logits > 0]
    if config.problem_type == "regression" or logits.shape[1] == 1:
        return [numbers(row) for row in logits]
    chances, labels = logits.softmax(-1).max(-1)
    return [f"{config.id2label[i]}\t{p:.4f}" for i, p in zip(labels.tolist(), chances.tolist(), strict=True)]


def _answer(pretrained: Pretrained, batch: dict[str, Tensor]) -> list[str]:
    """The likeliest span of the passage, and its probability."""
    tokenizer, output, lines = pretrained.processor, pretrained.model(**batch), []
    for ids, *ends in zip(_unpadded(batch), output.start_logits, output.end_logits, strict=True):
        separators = (ids[:-1] == tokenizer.sep_token_id).nonzero()
        first = int(separators.max()) + 1 if len(separators) else 0
        starts, stops, logits = spans(torch.stack(ends, 1)[first : max(first + 1, len(ids) - 1)])
        chance, best = logits.softmax(0).max(0)
        lines.append(
            f"{_decode(tokenizer, ids[first + starts[best] : first + stops[best] + 1])}\t{chance:.4f}"
        )
    return lines


def _tag(pretrained: Pretrained, batch: dict[str, Tensor]) -> list[str]:
    tokenizer, names = pretrained.processor, pretrained.model.config.id2label
    framing = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    return [
        " ".join(
            f"{tokenizer.convert_ids_to_tokens(token)}/{names[label]}"
            for token, label in zip(ids.tolist(), labels, strict=False)
            if token not in framing
        )
        for ids, labels in zip(
            _unpadded(batch), pretrained.model(**batch).logits.argmax(-1).tolist(), strict=True
        )
    ]


def _fill(pretrained: Pretrained, batch: dict[str, Tensor]) -> list[str]:
    """The text, with the likeliest token in the place of each mask token."""
    ids, tokenizer = batch["input_ids"], pretrained.processor
    filled = torch.where(ids == tokenizer.mask_token_id, pretrained.model(**batch).logits.argmax(-1), ids)
    return [_decode(tokenizer, row) for row in _unpadded(batch | {"input_ids": filled})]


def _embed(pretrained: Pretrained, batch: dict[str, Tensor]) -> list[str]:
    if pretrained.embedder is not None:
        return list(
            map(numbers, pretrained.embedder.read(pretrained.model(**batch), batch)["sentence_embedding"])
        )
    states = pretrained.model(**batch)[0]
    pooled = (
        states[:, 0] if pretrained.pooling == "cls" else (states * batch["attention_mask"][..., None]).sum(1)
    )
    return [numbers(row) for row in F.normalize(pooled.float(), dim=-1)]


def _generate(pretrained: Pretrained, batch: dict[str, Tensor]) -> list[str]:
    """Greedy decoding: a decoder's continuation, or an encoder-decoder's answer."""
    model, tokenizer = pretrained.model, pretrained.processor
    length = batch["input_ids"].shape[1]
    if is_causal(pretrained.model):
        to_the_left = batch["attention_mask"].argsort(dim=1, stable=True)
        batch = {key: tensor.gather(1, to_the_left) for key, tensor in batch.items()}
    most = length + _NEW_TOKENS if is_causal(pretrained.model) else 2 * length + _NEW_TOKENS
    filler = next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0)
    output = model.generate(
        **batch,
        max_length=min(most, pretrained.max_length),
        num_beams=1,
        do_sample=False,
        pad_token_id=filler,
    )
    return [_decode(tokenizer, row[length:] if is_causal(pretrained.model) else row) for row in output]


def _unpadded(batch: dict[str, Tensor]) -> list[Tensor]:
    return [ids[real.bool()] for ids, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


def _decode(tokenizer: Any, ids: Tensor) -> str:
    return " ".join(tokenizer.decode(ids, skip_special_tokens=True).split())


def numbers(row: Tensor) -> str:
    return " ".join(f"{value:.6g}" for value in row.tolist())
