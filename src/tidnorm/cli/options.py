"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tidnorm._core.errors import InputError

_READING = "Reading DATA"
# What compare, tidnorm.save and save_pretrained leave in a model's folder.
_MODEL_FILES = ("task.json", "tidnorm.json", "config.json")

Column = Annotated[str | None, Option(help="A name, or a number from 1.", rich_help_panel=_READING)]
Source = Annotated[str | None, Option(help="The language to translate from.", rich_help_panel=_READING)]
Target = Annotated[str | None, Option(help="The language to translate to.", rich_help_panel=_READING)]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def require_model(folder: Path) -> None:
    """Refuse a path that is no model's folder, without waiting for torch."""
    if any((folder / name).is_file() for name in _MODEL_FILES):
        return
    if saved := sorted([*folder.glob("models/*/task.json"), *folder.glob("*/task.json")]):
        raise InputError(
            f"{folder} holds a whole comparison. Pass one of its models, such as {saved[0].parent}."
        )
    cause = "holds no model" if folder.is_dir() else "is not a folder"
    raise InputError(f"{folder} {cause}. Pass a model's folder, written by compare, distill or tidnorm.save.")
