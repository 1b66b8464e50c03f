"""`tidnorm diagnose`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tidnorm.cli.ending import tell
from tidnorm.cli.options import Column, Source, Target, given, require_model
from tidnorm.errors import InputError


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

    from tidnorm.diagnostics.diagnose import diagnose
    from tidnorm.report.terminal import print_text

    diagnosis = diagnose(**_load(model, data, batches, reading), experiments=experiments)
    try:
        for line in str(diagnosis).splitlines():
            print_text(line)
    finally:  # A closed pipe must not cost the page.
        if html is not None:
            diagnosis.to_html(html)
    if html is not None:
        print_text(f"\nWrote {html}")


def _load(model: str, data: Path | None, limit: int, reading: dict[str, str]) -> dict[str, Any]:
    """The model, its batches and its loss, as `diagnose` takes them."""
    from tidnorm.experiments.trained import is_trained, load_trained

    if is_trained(model):
        return load_trained(model).diagnosis_inputs(data, limit, tell, **reading)
    if data is None or reading:
        raise InputError(
            f"{model} is not a model's folder from compare. Pass one of those, or a Hugging Face model "
            "with a plain text file as DATA and no column or language options."
        )
    from tidnorm.pretrained.loading import load_pretrained
    from tidnorm.pretrained.text import text_batches

    pretrained = load_pretrained(model)
    return {"model": pretrained.model, "batches": text_batches(pretrained, data, limit)}
