"""The state of an unfinished run, in one safetensors file."""

import hashlib
import os
from pathlib import Path
from typing import NoReturn

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tidnorm._core.errors import InputError, TidnormError
from tidnorm._core.files import atomic_path, tidy
from tidnorm._core.huggingface.models import is_encoder_decoder
from tidnorm.distill.migration import from_version_2
from tidnorm.distill.teacher_student import TeacherStudent

_VERSION = "3"
_READ = ("2", _VERSION)
_SAMPLES = 64


class Checkpoint:
    """A file that belongs to one teacher, its data and the norms that are kept. Any other is refused."""

    def __init__(self, path: str | os.PathLike[str], teacher: nn.Module, data: list[str]) -> None:
        self.path = Path(path)
        self._identity = {
            "tidnorm_distill": _VERSION,
            "teacher": _fingerprint(teacher),
            "data": " ".join(data),
        }
        self._found = _metadata(self.path) if self.path.exists() else None
        self._is_of_version_2 = (self._found or {}).get("tidnorm_distill") == "2"
        if self._found and self._is_of_version_2 and is_encoder_decoder(teacher):
            self._found["data"] = self._identity["data"]  # Its digests took in the decoder's input.
        if self._found is not None:
            self._check(self._found)

    def plan(self, steps: int, chosen: bool) -> int:
        """The length of the run. One that has begun can be made longer, and else keeps its own."""
        begun = int(self._found["steps"]) if self._found else 0
        if chosen and steps < begun:
            self._refuse(f"belongs to a run of {begun} steps, which cannot be cut to {steps}")
        self._identity["steps"] = str(steps := steps if chosen else begun or steps)
        self._identity["first_steps"] = str(first_steps(self.path) or steps)
        return steps

    def keeping(self, names: list[str], by_number: bool, pair: TeacherStudent) -> list[str]:
        """The norms to keep. A run that has begun has chosen its own."""
        if self._is_of_version_2 and not names:
            names = [name for name, stand_in in pair.stand_ins.items() if stand_in.channels_first]
        elif self._found:
            begun = self._found.get("kept", "").split()
            if len(begun) != len(names) or not (by_number or set(begun) == set(names)):
                self._refuse(f"belongs to a run that keeps other norms ({', '.join(begun) or 'none'})")
            names = begun
        self._identity["kept"] = " ".join(names)
        return names

    def load(self, pair: TeacherStudent) -> dict[str, Tensor] | None:
        if self._found is None:
            return None
        return from_version_2(load_file(self.path), pair) if self._is_of_version_2 else load_file(self.path)

    def save(self, state: dict[str, Tensor]) -> None:
        tidy(self.path.parent)
        with atomic_path(self.path) as draft:
            try:
                save_file({key: _own(tensor) for key, tensor in state.items()}, draft, self._identity)
            except SafetensorError as error:
                raise TidnormError(f"Cannot write {self.path}: {error}.") from error

    def _check(self, found: dict[str, str]) -> None:
        if "tidnorm_distill" not in found:
            problem = "is not a whole checkpoint of distill"
        elif found["tidnorm_distill"] not in _READ:
            problem = "was written by another version of tidnorm"
        elif found["teacher"] != self._identity["teacher"]:
            problem = "belongs to another model"
        elif set(found["data"].split()).isdisjoint(self._identity["data"].split()):
            problem = "belongs to a run on other batches (a loader that draws at random needs a fixed seed)"
        else:
            return
        self._refuse(problem)

    def _refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.path} {problem}. Choose another path, or delete it to start again.")


def first_steps(path: Path) -> int | None:
    """The length that the run had when it began, which decided how much data was drawn for it."""
    found = _metadata(path)
    return int(found.get("first_steps") or found.get("steps") or 0) or None


def _own(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.ndim else tensor.clone()  # A number may be a view of several.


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
