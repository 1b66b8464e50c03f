"""What a Sentence-Transformers model has around its Transformer: a prompt, a length limit and modules."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tidnorm._core.errors import InputError, import_extra

MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"


@dataclass(frozen=True)
class Embedder:
    """`settings` is plain data that is saved with the model. `whole` is the library's own, of a teacher."""

    modules: nn.Module
    settings: dict[str, Any]
    whole: Any = None

    def read(self, output: Any, batch: Any) -> dict[str, Tensor]:
        states = output[0].float()
        features = {key: batch[key].to(states.device) for key in ("input_ids", "attention_mask")}
        features |= {"token_embeddings": states, **self.settings["features"]}
        embedding = self.modules(features)["sentence_embedding"][:, : self.settings["dimensions"]]
        return {"sentence_embedding": embedding, "token_embeddings": states}

    def save(self, folder: Path) -> None:
        """All but the Transformer, which the library would rebuild with its norms."""
        self.whole.save(str(folder), create_model_card=False)
        for path in (folder / "config.json", *folder.glob("model*.safetensors*")):
            path.unlink()


def is_embedder(name: str, transformers: Any) -> bool:
    def file(file_name: str) -> str | None:
        try:
            return transformers.utils.cached_file(name, file_name)
        except OSError:
            return None

    settings = json.loads(Path(path).read_bytes()) if (path := file(_SETTINGS)) else {}
    return bool(file(MODULES)) and settings.get("model_type", "SentenceTransformer") == "SentenceTransformer"


def load_stock(name: str) -> tuple[Any, Any, Embedder]:
    """The Transformer, its tokenizer, and the rest."""
    library = import_extra("sentence_transformers", "transformers")
    whole = library.SentenceTransformer(name, device="cpu", trust_remote_code=False).float().eval()
    first, *rest = whole
    if not hasattr(first, "auto_model") or not first.save_in_root:
        raise InputError(f"{name} starts with a {type(first).__name__}, not with a Transformer to distil.")
    prompt = whole.prompts.get(whole.default_prompt_name) or ""
    length = whole.preprocess([""], prompt=prompt).get("prompt_length") if prompt else None
    settings = {
        "max_length": whole.max_seq_length,
        "prompt": prompt,
        "features": {} if length is None else {"prompt_length": int(length)},
        "dimensions": whole.truncate_dim,
    }
    return (
        first.auto_model,
        whole.tokenizer,
        Embedder(nn.Sequential(*rest).requires_grad_(False), settings, whole),
    )


def load_saved(folder: str, settings: dict[str, Any]) -> Embedder:
    util, modules = import_extra("sentence_transformers.util", "transformers"), []
    for entry in json.loads(Path(folder, MODULES).read_bytes())[1:]:
        if (
            not entry["type"].startswith("sentence_transformers.")
            or Path(entry["path"]).name != entry["path"]
        ):
            raise InputError(f"{folder} names the module {entry['type']}, which is not the library's own.")
        modules.append(util.import_from_string(entry["type"]).load(folder, subfolder=entry["path"]))
    return Embedder(nn.Sequential(*modules).eval().requires_grad_(False), settings)
