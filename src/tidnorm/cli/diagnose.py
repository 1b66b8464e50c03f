"""`tidnorm diagnose`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tidnorm._core.errors import InputError
from tidnorm.cli.ending import tell
from tidnorm.cli.options import Column, Source, Target, given, require_model


def diagnose(
    model: Annotated[str, Argument(help="A model's folder from compare, or a Hugging Face text model.")],
    data: Annotated[
        Path | None,
        Argument(help="Data as for compare; a text file for a Hugging Face model. Left out: built-in text."),
    ] = None,
    html: Annotated[Path | None, Option(help="Also write the diagnosis to this page.")] = None,
    batches: Annotated[int, Option(min=1, help="The most batches to measure.")] = 64,
    experiments: Annotated[bool, Option(help="Test the causes of the gap.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the page if it exists.")] = False,
    text_column: Column = None,
    label_column: Column = None,
    source: Source = None,
    target: Target = None,
) -> None:
    """Measure a model's train/eval gap, find its causes, and say what to do."""
    if html is not None and html.is_dir():
        raise InputError(f"{html} is a folder. Give --html the name of a file.")
    if html is not None and html.exists() and not overwrite:
        raise InputError(f"{html} exists. Choose another name, or pass --overwrite.")
    if Path(model).exists() or model.count("/") > 1:  # Anything else may be a name on the hub.
        require_model(Path(model))
    reading = given(text_column=text_column, label_column=label_column, source=source, target=target)

    from tidnorm.diagnose import diagnose
    from tidnorm.loading import open_model
    from tidnorm.report.terminal import print_text

    inputs = open_model(model).diagnosis_inputs(data, batches, tell, **reading)
    diagnosis = diagnose(**inputs, experiments=experiments)
    try:
        for line in str(diagnosis).splitlines():
            print_text(line)
    finally:  # A closed pipe must not cost the page.
        if html is not None:
            diagnosis.to_html(html)
    if html is not None:
        print_text(f"\nWrote {html}")
