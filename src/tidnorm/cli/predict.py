"""`tidnorm predict`."""

import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

from typer import Argument

from tidnorm._core.errors import InputError
from tidnorm.cli.ending import tell
from tidnorm.cli.options import require_model


def predict(
    model: Annotated[Path, Argument(help="A model's folder, written by compare or distill.")],
    file: Annotated[
        Path | None,
        Argument(
            help="Text, an example a line, or a picture, recording, folder or tar. Left out: standard input."
        ),
    ] = None,
) -> None:
    """Run a saved model on new text, pictures or recordings, and print a line for each."""
    require_model(model)
    from tidnorm.loading import open_model
    from tidnorm.report.text import visible

    lines = open_model(model).predict(file, tell)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Like the input, whatever the locale.
    line = None
    for line in lines:
        print(visible(line))
    if line is None and file is not None:
        raise InputError(f"{file} is empty. Give it an example on each line.")
