"""The work of `tidnorm distill`: load, distil, fold, time and save."""

import json
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tidnorm._core.batches import Batch, call
from tidnorm._core.errors import InputError, TidnormError
from tidnorm._core.files import tidy
from tidnorm._core.huggingface import answers
from tidnorm.distill import DistillError, distill_report
from tidnorm.distill.checkpoint import first_steps
from tidnorm.distill.distilling import distill_reading
from tidnorm.distill.outputs import named_outputs
from tidnorm.distill.recipe import default_steps
from tidnorm.fold import fold, fold_report
from tidnorm.integrations.transformers.loading import load_pretrained
from tidnorm.integrations.transformers.signals import picture_batches, speech_batches
from tidnorm.integrations.transformers.text import stream_batches
from tidnorm.storage import save

CHECKPOINT = "unfinished.safetensors"
_TIMINGS, _EXAMPLES = 5, 3


def distill_to_folder(
    source: str,
    modality: str,
    path: Path,
    out: Path,
    tell: Callable[[str], None],
    folding: dict[str, Any] | None,
    **options: Any,
) -> str:
    """Returns the report. `folding` holds options for `fold`, or None, and `options` those for `distill`."""
    _require_free(out)
    if not path.exists() or (modality == "text" and path.is_dir()):
        wanted = "a UTF-8 text file, plain or gzipped" if modality == "text" else "a folder or a tar"
        raise InputError(
            f"--{modality}: {path} is not a file{' or a folder' * (modality != 'text')}. Pass {wanted}."
        )
    pretrained = load_pretrained(source)
    if pretrained.modality != modality:
        raise InputError(
            f"{source} takes {pretrained.modality}. Give its inputs with --{pretrained.modality}."
        )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    teacher, embedder, files = pretrained.model.to(device), pretrained.embedder, pretrained.files()
    if modality == "text":
        steps = first_steps(out / CHECKPOINT) or options.get("steps") or default_steps(teacher)
        batches = stream_batches(pretrained, path, steps)
    else:
        batches = (picture_batches if modality == "images" else speech_batches)(pretrained, path, tell)
    first = list(islice(batches, _EXAMPLES))
    if embedder is not None:
        embedder.modules.to(device)
    try:
        read = named_outputs if embedder is None else embedder.read
        student = distill_reading(
            read, teacher, chain(first, batches), checkpoint=out / CHECKPOINT, **options
        )
    except DistillError as error:
        raise TidnormError(
            f"{error}\n\n{distill_report(error.student)}\n\n{out} keeps the work: the same command goes on "
            "from there with more --steps or a higher --tolerance."
        ) from error
    fidelity = distill_report(student)
    data: dict[str, Any] = {"version": 1, "model": source, modality: path.name, "fidelity": asdict(fidelity)}
    lines = [f"{source}, distilled on {path.name}", "", str(fidelity), ""]
    if folding is None:
        lines.append("Not folded: its norms are frozen batch norms, ready for fine-tuning.")
    else:
        student, example = _folded(student, (answers.completed(teacher, batch) for batch in first), folding)
        before, after = _milliseconds([teacher, student], example, device)
        data |= {"folding": asdict(fold_report(student)), "milliseconds": {"before": before, "after": after}}
        lines += [
            str(fold_report(student)),
            f"A batch of {' x '.join(map(str, example[teacher.main_input_name].shape))} on the "
            f"{'GPU' if device.type == 'cuda' else 'CPU'}: "
            f"{before:.1f} ms before, {after:.1f} ms after ({before / after:.2f}x).",
        ]
    report = "\n".join(lines)
    files |= {"report.txt": report + "\n", "report.json": json.dumps(data, indent=1) + "\n"}
    save(student, out, metadata={"sentence_transformers": embedder.settings} if embedder else {}, files=files)
    (out / CHECKPOINT).unlink()
    return report


def _folded(student: nn.Module, examples: Iterable[Any], options: dict[str, Any]) -> tuple[nn.Module, Any]:
    """On a rare input a student amplifies its own rounding, and no fold passes the check on that one."""
    failures = []
    for example in examples:
        try:
            return fold(student, example, **options), example
        except TidnormError as error:
            failures.append(error)
    raise TidnormError(f"{failures[0]} The same command with --no-fold saves the student.") from failures[0]


def _require_free(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file. Choose a new or empty folder.")
    tidy(out)
    names = (path.name for path in out.glob("*"))
    if found := next((name for name in names if name != CHECKPOINT and not name.startswith(".")), None):
        raise InputError(f"--out: {out} already holds {found}. Choose a new or empty folder.")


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
