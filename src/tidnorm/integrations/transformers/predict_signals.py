"""A line of output for each picture or recording: its name, a tab, and what the model makes of it."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from tidnorm._core.errors import InputError
from tidnorm._core.huggingface.answers import hushed
from tidnorm._core.huggingface.models import generates, transcribes
from tidnorm.formats.audio import RECORDINGS
from tidnorm.formats.collections import members
from tidnorm.formats.images import PICTURES, decode_picture
from tidnorm.integrations.transformers import signals
from tidnorm.integrations.transformers.loading import Pretrained
from tidnorm.integrations.transformers.predict import labels_of, no_format, numbers


@torch.no_grad()
def predict_signals(pretrained: Pretrained, path: Path | None, report: signals.Report) -> Iterator[str]:
    model, notes = pretrained.model, list[str]()
    if path is None:
        raise InputError(f"This model takes {pretrained.modality}. Pass a file, a folder or a tar as FILE.")
    embeds = type(model).__name__.endswith("Model") and not model.config.is_encoder_decoder
    if not (embeds or transcribes(model) or _classifies(model)):
        raise no_format(model)
    if pretrained.modality == "images":
        pictures = ((member.name, decode_picture(member)) for member in members(path, PICTURES, notes))
        while some := list(islice(pictures, signals.PICTURES_AT_ONCE)):
            names, pixels = zip(*some, strict=True)
            results = _results(model, _values(model(**signals.of_pictures(pretrained, pixels))))
            yield from (f"{name}\t{result}" for name, result in zip(names, results, strict=True))
    for member in members(path, RECORDINGS, notes) if pretrained.modality == "audio" else ():
        batches = [signals.of_samples(pretrained, piece) for piece in signals.windows_of(pretrained, member)]
        if transcribes(model) or not batches:
            result = " ".join(" ".join(_transcript(pretrained, batch) for batch in batches).split())
        else:
            (result,) = _results(model, torch.stack([_values(model(**batch)) for batch in batches]).mean(0))
        yield f"{member.name}\t{result}"
    for note in notes:
        report(note)


def _classifies(model: Any) -> bool:
    """The whole picture or recording, that is."""
    return "Classification" in (name := type(model).__name__) and "Frame" not in name


def _values(output: Any) -> torch.Tensor:
    """The logits, the model's own pooling, or the mean over tokens."""
    values = next(output[key] for key in ("logits", "pooler_output", "last_hidden_state") if key in output)
    return values.mean(1) if values.ndim == 3 else values.flatten(2).mean(2) if values.ndim > 3 else values


def _results(model: Any, values: torch.Tensor) -> list[str]:
    if _classifies(model):
        return labels_of(model.config, values)
    return [numbers(row) for row in values]


def _transcript(pretrained: Pretrained, batch: dict[str, torch.Tensor]) -> str:
    model = pretrained.model
    if generates(model):
        with hushed():
            ids = model.generate(**batch, num_beams=1, do_sample=False)
        return pretrained.processor.batch_decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )[0]
    return pretrained.processor.batch_decode(model(**batch).logits.argmax(-1))[0]
