"""Export a model as it comes from a saved folder: folded first, if it is not yet."""

import warnings
from pathlib import Path
from typing import Any

from torch import nn

from tidnorm._core.batches import Batch
from tidnorm._core.errors import InputError
from tidnorm.export.onnx import export_onnx
from tidnorm.fold import fold
from tidnorm.fold.record import Folding
from tidnorm.fold.source import read_norms


def fold_and_export(
    model: nn.Module, example: Batch, path: Path, *, overwrite: bool, **folding: Any
) -> list[str]:
    """Returns what to tell the user. `folding` holds options for `fold`."""
    if Folding.all_in(model) and folding:
        raise InputError(
            "This model was folded before it was saved, so the options for folding do not apply."
        )
    if not Folding.all_in(model) and read_norms(model)[0]:
        with warnings.catch_warnings(action="ignore"):  # The report repeats them.
            model = fold(model, example, **folding)
    reports = [str(part.report) for part in Folding.all_in(model).values()]
    exported = export_onnx(model, example, path, overwrite=overwrite)
    return [*(reports or ["The model has no batch norm to fold, and is exported as it is."]), str(exported)]
