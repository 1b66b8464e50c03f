"""`tidnorm predict`."""

import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

from typer import Argument

from tidnorm.cli.ending import tell
from tidnorm.cli.options import require_model
from tidnorm.errors import InputError


def predict(
    model: Annotated[Path, Argument(help="A model's folder, written by compare or distill.")],
    file: Annotated[
        Path | None,
        Argument(help="Text, an example a line, or a picture, folder or tar. Left out: standard input."),
    ] = None,
) -> None:
    """Run a saved model on new text or pictures, and print a line for each."""
    require_model(model)
    from tidnorm.experiments.readers import read_lines, read_pictures
    from tidnorm.experiments.trained import is_trained, load_trained
    from tidnorm.report.text import visible

    if is_trained(model):
        trained = load_trained(model)
        settings = trained.task.settings
        if settings.task == "image" and file is None:
            raise InputError(f"{model} classifies pictures. Pass a picture, a folder or a tar as FILE.")
        items = (
            read_pictures(file, settings.image_size)
            if file and settings.task == "image"
            else read_lines(file)
        )
        typed = {"at_once": 1} if file is None and sys.stdin.isatty() else {}
        lines = trained.predict(items, tell, **typed)
    else:
        from tidnorm.pretrained.predict import predict as predict_pretrained

        lines = predict_pretrained(model, read_lines(file))
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Like the input, whatever the locale.
    line = None
    for line in lines:
        print(visible(line))
    if line is None and file is not None:
        raise InputError(f"{file} is empty. Give it an example on each line.")
