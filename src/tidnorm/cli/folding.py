"""The options of the commands that fold a model."""

from typing import Annotated, Any

from typer import Option

MaxScale = Annotated[
    float | None,
    Option(
        min=1, help="Limit on rescaling a Post-Norm stream. The default suits fp16 and int8; inf is none."
    ),
]
Untie = Annotated[bool, Option("--untie", help="Fold into a copy of a tied output matrix.")]


def folding_options(max_scale: float | None, untie: bool) -> dict[str, Any]:
    """The keywords for `fold` that the user has set."""
    return ({} if max_scale is None else {"max_scale": max_scale}) | ({"untie": True} if untie else {})
