"""A Hugging Face model with its processor, from a hub name, a stock folder or one that tidnorm saved."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError

from tidnorm._core.errors import InputError, import_extra
from tidnorm._core.huggingface.answers import hushed
from tidnorm._core.huggingface.models import answers_questions, generates, position_limit, transcribes
from tidnorm.integrations import sentence_transformers
from tidnorm.integrations.sentence_transformers import Embedder
from tidnorm.storage import is_saved_model, load, read_metadata

_LENGTH_WITHOUT_A_LIMIT = 512
_NO_LIMIT = 10**6  # Tokenizers without a limit state a huge one.
_MODALITIES = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_values": "audio",
    "input_features": "audio",
}


@dataclass(frozen=True)
class Pretrained:
    """`pooling` ("mean" or "cls") makes one vector of a text, where there is no head and no `embedder`."""

    model: Any
    processor: Any  # For text, the tokenizer.
    embedder: Embedder | None = None
    pooling: str = "mean"

    @property
    def modality(self) -> str:
        return _MODALITIES[self.model.main_input_name]

    @property
    def prompt(self) -> str:
        return self.embedder.settings["prompt"] if self.embedder else ""

    @property
    def takes_pairs(self) -> bool:
        return not (self.embedder or generates(self.model))

    @property
    def needs_pairs(self) -> bool:
        """Sentence-Transformers marks its rerankers in their config."""
        marks = ("sbert_ce_default_activation_function", "sentence_transformers")
        reranks = self.takes_pairs and any(hasattr(self.model.config, mark) for mark in marks)
        return reranks or answers_questions(self.model)

    def files(self) -> dict[str, str | bytes]:
        """What is saved beside the model."""
        with TemporaryDirectory() as name, hushed():
            if self.embedder is not None:
                self.embedder.save(Path(name))
            elif not _is_timm(self.model):
                self.processor.save_pretrained(name)
            files = (path for path in Path(name).rglob("*") if path.is_file())
            return {path.relative_to(name).as_posix(): path.read_bytes() for path in files}

    @property
    def max_length(self) -> int:
        """The most tokens that the model takes at once."""
        limits: tuple[int | None, ...] = (position_limit(self.model), self.processor.model_max_length)
        limits += (self.embedder.settings["max_length"],) if self.embedder else ()
        return min((n for n in limits if n and n < _NO_LIMIT), default=_LENGTH_WITHOUT_A_LIMIT)


def load_pretrained(source: str | os.PathLike[str]) -> Pretrained:
    """Load the class that the model was saved as, head included, in eval mode. No code from it is run."""
    transformers = import_extra("transformers", "transformers")
    name = os.fspath(source)
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Pass the model's folder, or its name on the Hugging Face hub.")
    if not Path(name).exists() and (name.startswith(".") or Path(name).is_absolute()):
        raise InputError(
            f"{name} does not exist. Pass a model's folder, or its name on the Hugging Face hub."
        )
    with _explained(name):
        metadata = read_metadata(name) if is_saved_model(name) else None
        if metadata is None and sentence_transformers.is_embedder(name, transformers):
            return Pretrained(*sentence_transformers.load_stock(name))
        model: Any = _load_stock(name, transformers) if metadata is None else load(name)
        if model.main_input_name not in _MODALITIES:
            raise InputError(
                f"{name} takes {model.main_input_name}. Use it from Python, with your own batches."
            )
        settings = (metadata or {}).get("sentence_transformers")
        embedder = settings and sentence_transformers.load_saved(name, settings)
        processor = _load_processor(name, model, transformers)
    return Pretrained(model.eval(), processor, embedder, (metadata or {}).get("pooling", "mean"))


def _is_timm(model: Any) -> bool:
    return model.config.model_type == "timm_wrapper"


def _load_processor(name: str, model: Any, transformers: Any) -> Any:
    if _is_timm(model):  # Its settings are in the model's config.
        return transformers.TimmWrapperImageProcessor(model.config.pretrained_cfg)
    if (modality := _MODALITIES[model.main_input_name]) == "images":
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if modality == "audio":
        kind = transformers.AutoProcessor if transcribes(model) else transformers.AutoFeatureExtractor
        return kind.from_pretrained(name, trust_remote_code=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, a tokenizer is built from the model's type alone and knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer. Add one with tokenizer.save_pretrained(folder).")
    return tokenizer


def _load_stock(name: str, transformers: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if config.model_type == "timm_wrapper":
        import_extra("timm", "timm")
        kind = transformers.AutoModelForImageClassification if config.num_labels else transformers.AutoModel
    model, loading = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(key for key in loading["missing_keys"] if "pooler." not in key):
        raise InputError(
            f"{name} lacks {len(missing)} of a {type(model).__name__}'s weights, such as {missing[0]}, which "
            "would be random. Save the whole model, or correct `architectures` in its config.json."
        )
    return model


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Silence the library's load report, and turn its failures into one short message."""
    try:
        with hushed():
            yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot load {name}: {cause}. Pass a whole model's folder, or its name on the Hugging Face hub."
        ) from error
