"""The output folder of a comparison. Its results.json says which runs are done."""

import json
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tidnorm._core.errors import InputError
from tidnorm._core.files import write_text

RESULTS, REPORT, MODELS, CHECKPOINT = "results.json", "report.html", "models", "checkpoint.pt"
VERSION = 1


def write_results(folder: Path, results: dict[str, Any]) -> None:
    write_text(folder / RESULTS, json.dumps(results, indent=1, ensure_ascii=False) + "\n")


def claim(folder: Path, plan: str, held: ExitStack) -> tuple[Path, list[dict[str, Any]]]:
    """Lock a folder that is new or holds this plan unfinished. Return it and the runs that are done."""
    finished_runs(folder, plan)  # Before the lock, so that a refused folder is left as it was.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout as error:
        raise _Taken(f"Another comparison is writing to {folder}. Choose another --out.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    return folder, finished_runs(folder, plan)


def claim_free(folder: Path, plan: str, held: ExitStack) -> tuple[Path, list[dict[str, Any]]]:
    """Take the first of folder, folder-2, folder-3, ... that can be taken."""
    candidate, numbers = folder, count(2)
    while True:
        with suppress(_Taken):
            return claim(candidate, plan, held)
        candidate = folder.with_name(f"{folder.name}-{next(numbers)}")


def finished_runs(folder: Path, plan: str | None) -> list[dict[str, Any]]:
    """The runs that an interrupted comparison finished. With no plan, any interrupted one is accepted."""
    if not any((folder / name).exists() for name in (RESULTS, REPORT, MODELS)):
        return []
    try:
        results = json.loads((folder / RESULTS).read_bytes())
        nothing_to_lose = not results["runs"] and not (folder / MODELS).exists()
        unfinished = results["version"] == VERSION and not results["complete"]
        if unfinished and (nothing_to_lose or plan in (None, results["plan"])):
            return results["runs"]
    except (OSError, ValueError, KeyError, TypeError):
        pass  # Whatever it is, it is not ours to replace.
    raise _Taken(f"{folder} already holds another run. Choose another --out, or delete the folder.")


def clear_unfinished(model: Path) -> None:
    """Remove what a killed run wrote of its model before results.json could count it. Keep its checkpoint."""
    for path in model.glob("*"):
        if path.name != CHECKPOINT and path.is_file():
            path.unlink()


class _Taken(InputError):
    """The folder belongs to another comparison."""
