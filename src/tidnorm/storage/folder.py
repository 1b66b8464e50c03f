"""The folder of a saved model: `model.safetensors` and `tidnorm.json`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from tidnorm._core.errors import InputError, TidnormError
from tidnorm._core.files import atomic_files, reading, tidy, versioned
from tidnorm._core.huggingface import configs
from tidnorm._core.models import unwrap
from tidnorm._core.recipes import FORMAT_VERSION, RECIPE, recipe_text
from tidnorm.convert import install
from tidnorm.fold import record
from tidnorm.storage import weights

WEIGHTS = "model.safetensors"
_WAY_OUT = "Copy or save the model again."

Folder = str | os.PathLike[str]


def save(
    model: nn.Module,
    folder: Folder,
    *,
    metadata: Mapping[str, Any] | None = None,
    files: Mapping[str, str | bytes] | None = None,
) -> None:
    """Write a model, converted, distilled, folded or none of these, so that `load` gives it back exactly.

    The folder may hold other files, but none is replaced. A failed or interrupted save leaves no model.

    Args:
        metadata: Plain data for `read_metadata` to return.
        files: The content of more files to write with the model, by their path in the folder.
    """
    model, folder = unwrap(model), Path(folder)
    contents = {**(files or {}), RECIPE: recipe_text(model, metadata or {})}
    tensors = weights.collect(model)
    for name in files or {}:
        if name in (RECIPE, WEIGHTS) or Path(name).anchor or {"", ".."} & set(Path(name).parts or [""]):
            raise InputError(f"{name!r} cannot be the name of a file beside the model. Choose another.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. A model is saved as a folder: choose another name.")
    tidy(folder)
    for name in (WEIGHTS, *(Path(name).parts[0] for name in contents)):
        if (folder / name).exists():
            raise InputError(
                f"{folder} already holds {name}. Choose another folder, or delete that one first."
            )
    with atomic_files(folder, last=RECIPE) as draft:
        for name, content in contents.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            save_file(tensors, draft / WEIGHTS, metadata={"format": "pt"})
        except SafetensorError as error:
            raise TidnormError(f"Cannot write {folder / WEIGHTS}: {error}.") from error
        (draft / WEIGHTS).chmod((draft / RECIPE).stat().st_mode)  # safetensors ignores the umask.


def load(folder: Folder, model: nn.Module | None = None) -> nn.Module:
    """`tidnorm.load`, except that only a Hugging Face model is rebuilt without `model`."""
    recipe = _read_recipe(folder)
    with reading(Path(folder, WEIGHTS), _WAY_OUT, SafetensorError):
        tensors = load_file(Path(folder, WEIGHTS))
    with reading(Path(folder, RECIPE), _WAY_OUT):
        kind, cause = recipe["architecture"]["class"], None
        fresh = f"Pass a fresh instance, built as the saved one was: tidnorm.load(folder, model={kind}(...))."
        if model is None and needs_instance(folder):
            raise InputError(f"{folder} holds a {kind}, which cannot be rebuilt from a config. {fresh}")
        for candidate in configs.rebuilt(recipe["architecture"]) if model is None else [unwrap(model)]:
            if record.Folding.all_in(candidate):
                raise InputError(f"The model given for {folder} is already folded. {fresh}")
            try:
                record.replay(candidate, recipe["folding"])
                install.replay(candidate, recipe["norms"])
                weights.restore(candidate, tensors, recipe["tensors"])
                return candidate.eval()
            except (AttributeError, ValueError) as error:
                cause = cause or error
        raise InputError(
            f"{folder} does not fit this {type(candidate).__name__}: {cause}. {fresh}"
        ) from cause


def is_saved_model(folder: Folder) -> bool:
    return Path(folder, RECIPE).is_file()


def read_metadata(folder: Folder) -> dict[str, Any]:
    """The `metadata` given to `save`. No weights are read."""
    return _read_recipe(folder).get("metadata", {})


def needs_instance(folder: Folder) -> bool:
    """Whether only the code that defines the saved model's class can build it."""
    with reading(Path(folder, RECIPE), _WAY_OUT, AttributeError):
        return not configs.is_described(_read_recipe(folder)["architecture"])


def _read_recipe(folder: Folder) -> dict[str, Any]:
    path = Path(folder, RECIPE)
    if not is_saved_model(folder):
        problem = f"has no {RECIPE}" if path.parent.is_dir() else "is not a folder"
        raise InputError(f"{folder} {problem}. Pass a folder that tidnorm saved a model in.")
    with reading(path, _WAY_OUT):
        return versioned(json.loads(path.read_bytes()), FORMAT_VERSION, path)
