"""The state of an unfinished run, in one safetensors file."""

import hashlib
import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tidnorm._core.errors import InputError, TidnormError
from tidnorm._core.files import atomic_path, tidy

_VERSION = "2"
_SAMPLES = 64


class Checkpoint:
    """A file that belongs to one teacher, its data and a number of steps. Any other is refused."""

    def __init__(self, path: str | os.PathLike[str], teacher: nn.Module, data: list[str], steps: int) -> None:
        self.path = Path(path)
        self._identity = {
            "tidnorm_distill": _VERSION,
            "teacher": _fingerprint(teacher),
            "data": " ".join(data),
            "steps": str(steps),
        }
        if self.path.exists():
            self._check(_metadata(self.path))

    def load(self) -> dict[str, Tensor] | None:
        return load_file(self.path) if self.path.exists() else None

    def save(self, state: dict[str, Tensor]) -> None:
        tidy(self.path.parent)
        with atomic_path(self.path) as draft:
            try:
                save_file({key: tensor.contiguous() for key, tensor in state.items()}, draft, self._identity)
            except SafetensorError as error:
                raise TidnormError(f"Cannot write {self.path}: {error}.") from error

    def _check(self, found: dict[str, str]) -> None:
        if "tidnorm_distill" not in found:
            problem = "is not a whole checkpoint of distill"
        elif found["tidnorm_distill"] != _VERSION:
            problem = "was written by another version of tidnorm"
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


def _fingerprint(model: nn.Module) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for name, parameter in model.named_parameters():
        values = parameter.detach().flatten()
        sample = values[:: max(1, len(values) // _SAMPLES)].to("cpu", torch.float32)
        digest.update(f"{name} {tuple(parameter.shape)} {sample.tolist()}".encode())
    return digest.hexdigest()
