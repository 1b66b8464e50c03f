"""The state of an unfinished run, in one file that is replaced atomically."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from tidnorm._core.errors import InputError
from tidnorm._core.files import atomic_path, reading, versioned
from tidnorm.experiments.results import CHECKPOINT

_VERSION = 1


def write_checkpoint(folder: Path, identity: str, state: dict[str, Any]) -> None:
    content = io.BytesIO()  # Writing to a file itself, torch reports a full disk as an internal error.
    torch.save({"version": _VERSION, "identity": identity, **state}, content)
    with atomic_path(folder / CHECKPOINT) as draft:
        draft.write_bytes(content.getbuffer())


def read_checkpoint(folder: Path, identity: str) -> dict[str, Any] | None:
    """The state that a run with this identity left in the folder, if any."""
    path = folder / CHECKPOINT
    if not path.exists():
        return None
    with reading(
        path, "Delete it to train this run from the start.", RuntimeError, EOFError, pickle.UnpicklingError
    ):
        state = versioned(torch.load(path, map_location="cpu", weights_only=True), _VERSION, path)
        found = state["identity"]
    if found != identity:
        raise InputError(f"{path} belongs to other data or settings. Use another folder, or delete it.")
    return state
