"""Input for a model that comes without any."""

import inspect
from typing import Any

import torch

from tidnorm._core.errors import InputError
from tidnorm._core.huggingface.models import classifies

_BATCH, _LENGTH, _TARGET_LENGTH = 3, 7, 5


def made_up_example(model: Any) -> dict[str, Any]:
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
        if config.is_encoder_decoder and "decoder_input_ids" in accepted and not classifies(model):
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
