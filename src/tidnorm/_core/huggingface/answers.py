"""The input of an encoder-decoder's decoder, where a batch has none: the model's own greedy answers."""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tidnorm._core.batches import inputs_for
from tidnorm._core.errors import import_extra
from tidnorm._core.huggingface.models import generates, is_encoder_decoder, padding_id, setting
from tidnorm._core.models import dtype_of

_LONGEST_ANSWER, _LONGEST_TRANSCRIPT = 64, 160


@contextmanager
def hushed() -> Iterator[None]:
    """The library advises on options that are not the user's, and draws its bars into logs too."""
    logging = import_extra("transformers", "transformers").logging
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


def are_missing(model: nn.Module, batch: Mapping[str, Any]) -> bool:
    given = {"decoder_input_ids", "decoder_inputs_embeds", "labels"} & set(batch)
    return is_encoder_decoder(model) and generates(model) and not given


@torch.no_grad()
def greedy(model: Any, batch: Mapping[str, Any]) -> Tensor:
    """With the tokens that start the decoder, such as Whisper's language and task."""
    inputs = inputs_for(model, batch, dtype_of(model)).values
    inputs = {key: item for key, item in inputs.items() if not key.startswith("decoder") and key != "labels"}
    ids = inputs.get("input_ids")
    length = _LONGEST_TRANSCRIPT if ids is None else min(_LONGEST_ANSWER, ids.shape[1] + 4)
    length = min(length, (setting(model, "max_target_positions") or 2 * length) // 2)
    plain = {"min_length": 0, "num_beams": 1, "do_sample": False, "return_dict_in_generate": True}
    with hushed():
        return model.generate(**inputs, max_length=length, **plain)["sequences"].cpu()


def padded(model: nn.Module, answers: Sequence[Tensor]) -> dict[str, Tensor]:
    ids = pad_sequence(list(answers), batch_first=True, padding_value=padding_id(model))
    real = ids != padding_id(model)
    real[:, 0] = True  # T5 starts with its padding token.
    return {"decoder_input_ids": ids, "decoder_attention_mask": real.flip(1).cummax(1)[0].flip(1).long()}


def completed(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return batch | padded(model, list(greedy(model, batch))) if are_missing(model, batch) else batch
