"""Export a model as it comes from a saved folder: folded first, if it is not yet."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tidnorm.batches import Batch
from tidnorm.errors import InputError
from tidnorm.surgery.export import export_onnx
from tidnorm.surgery.fold import fold
from tidnorm.surgery.fold.record import foldings
from tidnorm.surgery.fold.source import read_norms
from tidnorm.surgery.storage.folder import hand_written_class, load

_BATCH, _LENGTH, _TARGET_LENGTH = 3, 7, 5


def fold_and_export(
    model: nn.Module, example: Batch, path: Path, *, overwrite: bool, **folding: Any
) -> list[str]:
    """Returns what to tell the user. `folding` holds options for `fold`."""
    if foldings(model) and folding:
        raise InputError(
            "This model was folded before it was saved, so the options for folding do not apply."
        )
    if not foldings(model) and read_norms(model)[0]:
        with warnings.catch_warnings(action="ignore"):  # The report repeats them.
            model = fold(model, example, **folding)
    reports = [str(part.report) for part in foldings(model).values()]
    exported = export_onnx(model, example, path, overwrite=overwrite)
    return [*(reports or ["The model has no batch norm to fold, and is exported as it is."]), str(exported)]


def load_with_example(folder: Path) -> tuple[nn.Module, Batch]:
    """A saved Hugging Face model, and input for it."""
    if (name := hand_written_class(folder)) is not None:
        raise InputError(
            f"{folder} holds a {name}, which only your code can build. In Python, load it with "
            "tidnorm.load(folder, model=...), then call tidnorm.export_onnx(model, example, path)."
        )
    model: Any = load(folder)
    if model.dtype == torch.bfloat16:  # ONNX Runtime's CPU kernels lack it.
        model.float()
    return model, _made_up_example(model)


def _made_up_example(model: Any) -> dict[str, Any]:
    """Input for a Hugging Face text or image model, with padding."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)
    example: dict[str, Any] = {}
    if model.main_input_name == "input_ids":
        vocabulary = model.get_input_embeddings().num_embeddings
        mask = torch.arange(_LENGTH) < torch.arange(_LENGTH, _LENGTH - _BATCH, -1)[:, None]
        tokens = torch.randint(vocabulary // 2, vocabulary, mask.shape, generator=generator)
        if isinstance(end := getattr(config, "eos_token_id", None), int) and end < vocabulary:
            tokens[:, 2] = end  # Classifiers on encoder-decoders read the state at this token.
        example = {"input_ids": tokens, "attention_mask": mask.long()}
        if "token_type_ids" in accepted and getattr(config, "type_vocab_size", 1) > 1:
            example["token_type_ids"] = torch.zeros_like(tokens)
        if config.is_encoder_decoder and "decoder_input_ids" in accepted and not _classifies(model):
            example["decoder_input_ids"] = tokens[:, :_TARGET_LENGTH].clone()
    elif model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (_BATCH - 1, config.num_channels, *((size, size) if isinstance(size, int) else size))
        example = {"pixel_values": torch.randn(shape, generator=generator).to(model.dtype)}
    else:
        raise InputError(
            f"{type(model).__name__} takes {model.main_input_name}, for which no example can be made up. "
            "In Python, call tidnorm.export_onnx(model, example, path)."
        )
    return example | ({"use_cache": False} if "use_cache" in accepted else {})


def _classifies(model: nn.Module) -> bool:
    return type(model).__name__.endswith(("Classification", "QuestionAnswering"))
