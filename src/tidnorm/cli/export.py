"""`tidnorm export`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from tidnorm.cli.folding import MaxScale, Untie, folding_options
from tidnorm.cli.options import require_model


def export(
    model: Annotated[Path, typer.Argument(help="A model's folder, from compare, distill or tidnorm.save.")],
    out: Annotated[Path, typer.Argument(help="The ONNX file to write.")],
    max_scale: MaxScale = None,
    untie: Untie = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
) -> None:
    """Fold a saved model and write it as ONNX, checked in ONNX Runtime."""
    require_model(model)
    from tidnorm.export.onnx import require_free
    from tidnorm.export.saved import fold_and_export
    from tidnorm.loading import open_model
    from tidnorm.report.terminal import print_text

    require_free(out, overwrite)
    loaded, example = open_model(model).export_inputs()
    logging.getLogger("tidnorm").setLevel(logging.ERROR)  # The reports below say the same.
    reports = fold_and_export(loaded, example, out, overwrite=overwrite, **folding_options(max_scale, untie))
    for line in "\n".join([*reports, f"Wrote {out}"]).splitlines():
        print_text(line)
