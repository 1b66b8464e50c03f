"""A Hugging Face model, by name or folder, as the commands use it."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tidnorm import storage
from tidnorm._core.errors import InputError
from tidnorm._core.huggingface.examples import made_up_example
from tidnorm.formats import read_lines
from tidnorm.integrations.transformers.loading import load_pretrained
from tidnorm.integrations.transformers.predict import predict
from tidnorm.integrations.transformers.predict_signals import predict_signals
from tidnorm.integrations.transformers.text import text_batches


class Source(NamedTuple):
    name: str | os.PathLike[str]

    def predict(self, file: Path | None, report: Callable[[str], None]) -> Iterator[str]:
        pretrained = load_pretrained(self.name)
        if pretrained.modality == "text":
            return predict(pretrained, read_lines(file, tabs=True), report)
        return predict_signals(pretrained, file, report)

    def export_inputs(self) -> tuple[Any, dict[str, Any]]:
        if storage.needs_instance(self.name):
            raise InputError(
                f"{self.name} holds a model that only your code can build. In Python, load it with "
                "tidnorm.load(folder, model=...), then call tidnorm.export_onnx(model, example, path)."
            )
        model: Any = storage.load(self.name)
        if model.dtype == torch.bfloat16:  # ONNX Runtime's CPU kernels lack it.
            model.float()
        return model, made_up_example(model)

    def diagnosis_inputs(self, data: Path | None, limit: int, report: Any, **reading: Any) -> dict[str, Any]:
        if data is None or reading:
            raise InputError(
                f"{self.name} is not a model's folder from compare. Pass one of those, or a Hugging Face "
                "model with a plain text file as DATA and no column or language options."
            )
        pretrained = load_pretrained(self.name)
        if pretrained.modality != "text":
            raise InputError(
                f"{self.name} takes {pretrained.modality}, not text. Call tidnorm.diagnose in Python."
            )
        return {"model": pretrained.model, "batches": text_batches(pretrained, data, limit)}
