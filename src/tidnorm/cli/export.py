"""`tidnorm export`."""

import logging
from pathlib import Path
from typing import Annotated, Any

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
    from tidnorm.experiments.trained import is_trained, load_trained
    from tidnorm.report.terminal import print_text
    from tidnorm.surgery.export import require_free
    from tidnorm.surgery.export_saved import fold_and_export, load_with_example

    require_free(out, overwrite)
    example: Any
    if is_trained(model):
        trained = load_trained(model)
        loaded, example = trained.model, trained.example()
    else:
        loaded, example = load_with_example(model)
    logging.getLogger("tidnorm").setLevel(logging.ERROR)  # The reports below say the same.
    reports = fold_and_export(loaded, example, out, overwrite=overwrite, **folding_options(max_scale, untie))
    for line in "\n".join([*reports, f"Wrote {out}"]).splitlines():
        print_text(line)
