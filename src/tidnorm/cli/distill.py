"""`tidnorm distill`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from tidnorm._core.errors import InputError
from tidnorm.cli.ending import tell
from tidnorm.cli.folding import MaxScale, Untie, folding_options
from tidnorm.cli.options import given


def distill(
    model: Annotated[str, Argument(help="A Hugging Face or timm model: its name on the hub, or its folder.")],
    out: Annotated[Path, Option(help="A new folder for the model. The same command resumes a run there.")],
    text: Annotated[
        Path | None, Option(help="UTF-8 text like the model's inputs. A tab separates the texts of a pair.")
    ] = None,
    images: Annotated[Path | None, Option(help="A folder or a tar of pictures.")] = None,
    audio: Annotated[Path | None, Option(help="A folder or a tar of recordings, at any rate.")] = None,
    keep: Annotated[
        str,
        Option(metavar="N", help="Leave the N norms whose removal costs most, or those that a glob names."),
    ] = "0",
    clamp: Annotated[
        bool, Option(help="Bound each replaced norm's input. The clamps stay in the model.")
    ] = True,
    steps: Annotated[
        int | None, Option(min=1, help="Steps of about 1,000 tokens. The default follows the model's size.")
    ] = None,
    tolerance: Annotated[
        float, Option(help="The largest share of the teacher's quality on held-out inputs that may be lost.")
    ] = 0.1,
    fold: Annotated[bool, Option(help="Leave the model unfolded to fine-tune it further.")] = True,
    max_scale: MaxScale = None,
    untie: Untie = False,
) -> None:
    """Remove the norms from a pretrained model, using unlabelled text, pictures or speech."""
    folding = folding_options(max_scale, untie)
    if folding and not fold:
        raise InputError("--max-scale and --untie are options of folding. Leave them out with --no-fold.")
    if len(data := given(text=text, images=images, audio=audio)) != 1:
        raise InputError("Give the model's inputs by one of --text, --images and --audio.")
    ((modality, path),) = data.items()
    from tidnorm.integrations.transformers.distilling import CHECKPOINT, distill_to_folder
    from tidnorm.report.text import visible

    logging.getLogger("tidnorm").setLevel(logging.ERROR)  # The report says the same.
    options = {"steps": steps, "tolerance": tolerance, "clamp": clamp}
    options["keep"] = int(keep) if keep.removeprefix("-").isdecimal() else keep  # type: ignore[assignment]
    try:
        report = distill_to_folder(model, modality, path, out, tell, folding if fold else None, **options)
    except KeyboardInterrupt:
        way_on = "go on from here" if (out / CHECKPOINT).exists() else "start again"
        tell(f"interrupted. Run the same command to {way_on}.")
        raise Exit(130) from None
    echo(visible(f"{report}\nWrote {out}"))
