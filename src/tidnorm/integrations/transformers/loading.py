"""A Hugging Face text model with its tokenizer, from a hub name, a stock folder or one that tidnorm saved."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from tidnorm._core.errors import InputError, import_extra
from tidnorm._core.huggingface.models import position_limit
from tidnorm.storage import is_saved_model, load, read_metadata

_LENGTH_WITHOUT_A_LIMIT = 512
_NO_LIMIT = 10**6  # Tokenizers without a limit state a huge one.


@dataclass(frozen=True)
class Pretrained:
    """`pooling` ("mean" or "cls") is how a model without a head makes one vector of a text."""

    model: Any
    tokenizer: Any
    pooling: str = "mean"

    @property
    def max_length(self) -> int:
        """The most tokens that the model takes at once."""
        limits = (position_limit(self.model), self.tokenizer.model_max_length)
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
    with _explained(name, transformers):
        saved = is_saved_model(name)
        model: Any = load(name) if saved else _load_stock(name, transformers)
        if model.main_input_name != "input_ids":
            raise InputError(
                f"{name} takes {model.main_input_name}, not text. Use it from Python, with your own batches."
            )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Without its files, a tokenizer is built from the model's type alone and knows no word.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{name} has no tokenizer. Add one with tokenizer.save_pretrained(folder).")
        pooling = read_metadata(name).get("pooling", "mean") if saved else _pooling(name, transformers)
    return Pretrained(model.eval(), tokenizer, pooling)


def _load_stock(name: str, transformers: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model, loading = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(key for key in loading["missing_keys"] if "pooler." not in key):
        raise InputError(
            f"{name} lacks {len(missing)} of a {type(model).__name__}'s weights, such as {missing[0]}, which "
            "would be random. Save the whole model, or correct `architectures` in its config.json."
        )
    return model


def _pooling(name: str, transformers: Any) -> str:
    """Sentence-Transformers keeps its choice in a file beside the model."""
    try:
        path = transformers.utils.cached_file(name, "1_Pooling/config.json")
    except OSError:
        return "mean"
    settings = json.loads(Path(path).read_bytes()) if path else {}
    return (
        "cls" if settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls" else "mean"
    )


@contextmanager
def _explained(name: str, transformers: Any) -> Iterator[None]:
    """Silence the library's load report, and turn its failures into one short message."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot load {name}: {cause}. Pass a whole model's folder, or its name on the Hugging Face hub."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
