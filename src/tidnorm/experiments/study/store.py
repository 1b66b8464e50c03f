"""A study's output folder: `runs/KEY.json` for each finished run, and `NAME/plan.json` for each table."""

import json
from pathlib import Path
from typing import Any

from tidnorm import __version__
from tidnorm._core.errors import InputError
from tidnorm._core.files import reading, versioned, write_text

FORMAT_VERSION = 1
RUNS, CHECKPOINTS, PLAN = "runs", ".checkpoints", "plan.json"


def _write(path: Path, content: dict[str, Any]) -> None:
    lines = [
        f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'), allow_nan=False)}"
        for key, value in ({"version": FORMAT_VERSION, "tidnorm": __version__} | content).items()
    ]
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def _read(path: Path, needed: str) -> dict[str, Any]:
    with reading(path, "Restore it, or remove it and run the study again."):
        content = versioned(json.loads(path.read_bytes()), FORMAT_VERSION, path)
        return {needed: content[needed], **content}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _run_path(self, key: str) -> Path:
        return self.folder / RUNS / f"{key}.json"

    def checkpoint_folder(self, key: str) -> Path:
        return self.folder / CHECKPOINTS / key

    def read_run(self, key: str) -> dict[str, Any] | None:
        path = self._run_path(key)
        return _read(path, "status") if path.exists() else None

    def write_run(self, key: str, data: str, run: dict[str, Any]) -> None:
        measured = {name: _rounded(value) for name, value in run.items() if name != "samples"}
        _write(self._run_path(key), {"data": data} | measured | {"settings": run["settings"]})

    def check_free(self, name: str) -> None:
        """A study rewrites its own table, and nothing else."""
        folder = self.folder / name
        if name.lower() in (RUNS, CHECKPOINTS):
            raise InputError(
                f"A study cannot be named {name}, since {folder} holds the runs. Rename its file."
            )
        occupied = folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*"))
        if occupied and not (folder / PLAN).exists():
            raise InputError(f"{folder} holds something that is not a study. Choose another --out.")

    def read_plan(self, name: str) -> dict[str, Any]:
        path = self.folder / name / PLAN
        if not path.exists():
            raise InputError(f"{path} does not exist. Run the study first, or give its folder with --out.")
        return _read(path, "rows")

    def write_plan(self, name: str, plan: dict[str, Any]) -> None:
        _write(self.folder / name / PLAN, plan)
