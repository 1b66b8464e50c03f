"""The state of an unfinished run, in one safetensors file."""

import hashlib
import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tidnorm.errors import InputError, TidnormError
from tidnorm.files import atomic_path

_VERSION = "2"
_SAMPLES = 64


class Checkpoint:
    """A file that belongs to one teacher, its data and a number of steps. Any other is refused.

    `by_default` says that the user did not choose `steps`.
    """

    def __init__(
        self, path: str | os.PathLike[str], teacher: nn.Module, data: list[str], steps: int, by_default: bool
    ) -> None:
        self.path, found = Path(path), _metadata(Path(path))
        # Version 1 had longer default runs. One that it began keeps its length, however often it is resumed.
        begun_in_1 = "1" in (found.get("tidnorm_distill"), found.get("begun_in"))
        self.steps = max(steps, int(found["steps"])) if by_default and begun_in_1 else steps
        self._identity = {
            "tidnorm_distill": _VERSION,
            "teacher": _fingerprint(teacher),
            "data": " ".join(data),
            "steps": str(self.steps),
            "begun_in": "1" if begun_in_1 else _VERSION,
        }
        if self.path.exists():
            self._check(found)

    def load(self) -> dict[str, Tensor] | None:
        if not self.path.exists():
            return None
        state = load_file(self.path)
        return _from_version_1(state) if _metadata(self.path)["tidnorm_distill"] == "1" else state

    def save(self, state: dict[str, Tensor]) -> None:
        with atomic_path(self.path) as draft:
            try:
                save_file({key: tensor.contiguous() for key, tensor in state.items()}, draft, self._identity)
            except SafetensorError as error:
                raise TidnormError(f"Cannot write {self.path}: {error}.") from error

    def _check(self, found: dict[str, str]) -> None:
        if "tidnorm_distill" not in found:
            problem = "is not a whole checkpoint of distill"
        elif found["tidnorm_distill"] not in ("1", _VERSION):
            problem = "was written by a newer tidnorm"
        elif found["teacher"] != self._identity["teacher"]:
            problem = "belongs to another model"
        elif set(found["data"].split()).isdisjoint(self._identity["data"].split()):
            problem = "belongs to a run on other batches (a loader that draws at random needs a fixed seed)"
        elif found["steps"] != self._identity["steps"]:
            problem = f"belongs to a run of {found['steps']} steps, not {self._identity['steps']}"
        else:
            return
        raise InputError(f"{self.path} {problem}. Choose another path, or delete it to start again.")


def _metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}


def _from_version_1(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """It was written only after the whole refit. Its optimiser is not today's, so a new one takes over."""
    kept = {key: tensor for key, tensor in state.items() if not key.startswith("adam.")}
    norms = sum(key.endswith(".log_scale") for key in state)
    return kept | {"progress": torch.tensor([*state["progress"].tolist(), norms])}


def _fingerprint(model: nn.Module) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for name, parameter in model.named_parameters():
        values = parameter.detach().flatten()
        sample = values[:: max(1, len(values) // _SAMPLES)].to("cpu", torch.float32)
        digest.update(f"{name} {tuple(parameter.shape)} {sample.tolist()}".encode())
    return digest.hexdigest()
