"""The work of `tidnorm distill`: load, distil, fold, time and save."""

import json
import statistics
import time
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from tidnorm._core.batches import Batch, call
from tidnorm._core.errors import InputError
from tidnorm._core.files import tidy
from tidnorm.distill import distill, distill_report
from tidnorm.distill.recipe import default_steps
from tidnorm.fold import fold, fold_report
from tidnorm.integrations.transformers.loading import load_pretrained
from tidnorm.integrations.transformers.text import stream_batches
from tidnorm.storage import save

CHECKPOINT = "unfinished.safetensors"
_TIMINGS = 5


def distill_to_folder(
    source: str, text: Path, out: Path, *, steps: int | None, tolerance: float, folding: dict[str, Any] | None
) -> str:
    """Returns the report. `folding` holds options for `fold`; None saves the model unfolded."""
    _require_free(out)
    if not text.exists() or text.is_dir():
        raise InputError(f"--text: {text} is not a file. Pass a UTF-8 text file, plain or gzipped.")
    pretrained = load_pretrained(source)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    teacher = pretrained.model.to(device)
    batches = stream_batches(pretrained, text, steps or default_steps(teacher))
    example = next(batches)
    student = distill(
        teacher, chain([example], batches), steps=steps, checkpoint=out / CHECKPOINT, tolerance=tolerance
    )
    fidelity = distill_report(student)
    data: dict[str, Any] = {"version": 1, "model": source, "text": text.name, "fidelity": asdict(fidelity)}
    lines = [f"{source}, distilled on {text.name}", "", str(fidelity), ""]
    if folding is None:
        lines.append("Not folded: its norms are frozen batch norms, ready for fine-tuning.")
    else:
        student = fold(student, example, **folding)
        before, after = _milliseconds([teacher, student], example, device)
        rows, length = example["input_ids"].shape
        data |= {"folding": asdict(fold_report(student)), "milliseconds": {"before": before, "after": after}}
        lines += [
            str(fold_report(student)),
            f"A batch of {rows} x {length} tokens on the {'GPU' if device.type == 'cuda' else 'CPU'}: "
            f"{before:.1f} ms before, {after:.1f} ms after ({before / after:.2f}x).",
        ]
    report = "\n".join(lines)
    files = {"report.txt": report + "\n", "report.json": json.dumps(data, indent=1) + "\n"}
    save(
        student, out, metadata={"pooling": pretrained.pooling}, files=_files_of(pretrained.tokenizer) | files
    )
    (out / CHECKPOINT).unlink()
    return report


def _require_free(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file. Choose a new or empty folder.")
    tidy(out)
    names = (path.name for path in out.glob("*"))
    if found := next((name for name in names if name != CHECKPOINT and not name.startswith(".")), None):
        raise InputError(f"--out: {out} already holds {found}. Choose a new or empty folder.")


def _files_of(tokenizer: Any) -> dict[str, str | bytes]:
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@torch.no_grad()
def _milliseconds(models: list[nn.Module], batch: Batch, device: torch.device) -> list[float]:
    """Medians, taken in turns so that a busy machine slows both alike. The first round warms up."""
    rounds = [[_seconds(model, batch, device) for model in models] for _ in range(1 + _TIMINGS)]
    return [1000 * statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _seconds(model: nn.Module, batch: Batch, device: torch.device) -> float:
    start = time.perf_counter()
    call(model, batch)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
