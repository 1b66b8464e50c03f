"""The folder of a saved model: `model.safetensors` and `tidnorm.json`."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tidnorm import __version__
from tidnorm.errors import InputError, TidnormError
from tidnorm.files import atomic_path, write_text
from tidnorm.surgery import install
from tidnorm.surgery.fold import record
from tidnorm.surgery.storage import architecture, weights
from tidnorm.wrappers import unwrap

FORMAT_VERSION = 1
RECIPE = "tidnorm.json"
WEIGHTS = "model.safetensors"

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
        files: The content of more files to write with the model, by name.
    """
    model, folder = unwrap(model), Path(folder)
    recipe = _recipe(model, metadata or {})
    tensors = weights.collect(model, recipe["tensors"])
    try:
        contents = {**(files or {}), RECIPE: json.dumps(recipe, indent=1) + "\n"}
    except TypeError as error:
        raise InputError(f"The metadata must be plain data that JSON can hold: {error}.") from error
    for name in files or {}:
        if name in (RECIPE, WEIGHTS) or Path(name).name != name:
            raise InputError(f"{name!r} cannot be the name of a file beside the model. Choose another.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. A model is saved as a folder: choose another name.")
    for name in (WEIGHTS, *contents):
        if (folder / name).exists():
            raise InputError(
                f"{folder} already holds {name}. Choose another folder, or delete that one first."
            )
    _write(folder, tensors, contents)


def write_recipe(model: nn.Module, folder: Folder) -> None:
    """Make a folder that `save_pretrained` has just written one that `load` opens."""
    write_text(Path(folder) / RECIPE, json.dumps(_recipe(model, {}), indent=1) + "\n")


def _recipe(model: nn.Module, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "written_by": f"tidnorm {__version__}",
        "architecture": architecture.describe(model),
        "norms": install.recipe(model),
        "folding": record.describe(model),
        "tensors": weights.layout_of(model),
        "metadata": dict(metadata),
    }


def _write(folder: Path, tensors: dict[str, Tensor], contents: dict[str, str | bytes]) -> None:
    with ExitStack() as drafts:
        if folder.exists():
            # Nothing is renamed until all is written, and the recipe, which marks a model, goes last.
            names = reversed([WEIGHTS, *contents])
            paths = {name: drafts.enter_context(atomic_path(folder / name)) for name in names}
        else:
            draft = drafts.enter_context(atomic_path(folder))
            draft.mkdir()
            paths = {name: draft / name for name in (WEIGHTS, *contents)}
        for name, content in contents.items():
            paths[name].write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            save_file(tensors, paths[WEIGHTS], metadata={"format": "pt"})
        except SafetensorError as error:
            raise TidnormError(f"Cannot write {folder / WEIGHTS}: {error}.") from error
        paths[WEIGHTS].chmod(paths[RECIPE].stat().st_mode)  # safetensors ignores the umask.


def load(folder: Folder, model: nn.Module | None = None) -> nn.Module:
    """`tidnorm.load`, except that only a Hugging Face model is rebuilt without `model`."""
    folder = Path(folder)
    recipe = _read_recipe(folder)
    tensors = _read_weights(folder / WEIGHTS)
    given = model is not None
    try:
        kind = recipe["architecture"]["class"]
        model = architecture.build(recipe["architecture"]) if model is None else unwrap(model)
        if model is None:
            raise InputError(
                f"{folder} holds a {kind}, which cannot be rebuilt from a config. "
                f"Pass a fresh instance: tidnorm.load(folder, model={kind}(...))."
            )
        if record.foldings(model):
            raise InputError(f"The model given for {folder} is already folded. Pass a fresh {kind}.")
        record.replay(model, recipe["folding"])
        install.replay(model, recipe["norms"])
        weights.restore(model, tensors, recipe["tensors"])
    except TidnormError:
        raise
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{folder / RECIPE} is damaged ({error!r}). Copy or save the model again."
        ) from error
    except (AttributeError, ValueError) as error:
        way_out = "Build it as the saved one was built." if given else "Copy or save the model again."
        raise InputError(f"{folder} does not fit this {type(model).__name__}: {error}. {way_out}") from error
    return model.eval()


def is_saved_model(folder: Folder) -> bool:
    return (Path(folder) / RECIPE).is_file()


def read_metadata(folder: Folder) -> dict[str, Any]:
    """The `metadata` given to `save`. No weights are read."""
    return _read_recipe(Path(folder)).get("metadata", {})


def is_experiment(folder: Folder) -> bool:
    """Whether the saved model is one of `tidnorm compare`'s."""
    described = _read_recipe(Path(folder)).get("architecture")
    return isinstance(described, dict) and described.get("library") == "tidnorm"


def hand_written_class(folder: Folder) -> str | None:
    """The name of the saved model's class, if `load` needs an instance of it."""
    described = _read_recipe(Path(folder)).get("architecture", {})
    return None if described.get("library") == "transformers" else described.get("class")


def _read_recipe(folder: Path) -> dict[str, Any]:
    path = folder / RECIPE
    if not is_saved_model(folder):
        problem = f"has no {RECIPE}" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {problem}. Pass a folder that tidnorm saved a model in.")
    try:
        recipe = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(
            f"{path} is cut short or damaged ({error}). Copy or save the model again."
        ) from error
    version = recipe.get("version") if isinstance(recipe, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is damaged: it has no format version. Copy or save the model again.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that tidnorm "
            f"{__version__} reads. Upgrade tidnorm."
        )
    return recipe


def _read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy or save the model again.")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(
            f"{path} is cut short or damaged ({error}). Copy or save the model again."
        ) from error
