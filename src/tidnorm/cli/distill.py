"""`tidnorm distill`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from tidnorm._core.errors import InputError
from tidnorm.cli.folding import MaxScale, Untie, folding_options


def distill(
    model: Annotated[str, Argument(help="A Hugging Face text model: its name on the hub, or its folder.")],
    text: Annotated[Path, Option(help="UTF-8 text like the model's inputs, plain or gzipped, of any size.")],
    out: Annotated[Path, Option(help="A new folder for the model. The same command resumes a run there.")],
    steps: Annotated[
        int | None, Option(min=1, help="Steps of about 1,000 tokens. The default follows the model's size.")
    ] = None,
    tolerance: Annotated[
        float, Option(help="The largest relative error, and KL, on held-out text that is not a failure.")
    ] = 0.5,
    fold: Annotated[bool, Option(help="Leave the model unfolded to fine-tune it further.")] = True,
    max_scale: MaxScale = None,
    untie: Untie = False,
) -> None:
    """Remove every norm from a pretrained model, using unlabelled text."""
    folding = folding_options(max_scale, untie)
    if folding and not fold:
        raise InputError("--max-scale and --untie are options of folding. Leave them out with --no-fold.")
    from tidnorm.integrations.transformers.distilling import CHECKPOINT, distill_to_folder
    from tidnorm.report.text import visible

    logging.getLogger("tidnorm").setLevel(logging.ERROR)  # The report says the same.
    try:
        report = distill_to_folder(
            model, text, out, steps=steps, tolerance=tolerance, folding=folding if fold else None
        )
    except KeyboardInterrupt:
        way_on = "go on from here" if (out / CHECKPOINT).exists() else "start again"
        echo(f"tidnorm: interrupted. Run the same command to {way_on}.", err=True)
        raise Exit(130) from None
    echo(visible(f"{report}\nWrote {out}"))
