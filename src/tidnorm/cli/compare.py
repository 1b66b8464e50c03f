"""`tidnorm compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tidnorm.cli.options import Column, Source, Target, given


def compare(
    data: Annotated[
        Path | None,
        Argument(help="A folder of train, valid and test files, or one file. Left out: built-in text."),
    ] = None,
    task: Annotated[
        str | None, Option(help="tag, classify, lm, translate or image. Default: detected.")
    ] = None,
    norms: Annotated[
        str | None,
        Option(help="Any of ln, bn, rbn, balanced, brn, powernorm, mabn, dyt, rms. Default: the first four."),
    ] = None,
    placement: Annotated[str | None, Option(help="post, pre or post,pre. Default: post.")] = None,
    preset: Annotated[str | None, Option(help="tiny, small or paper. Default: tiny.")] = None,
    seeds: Annotated[int, Option(min=1, max=1000, help="Runs of each norm.")] = 1,
    steps: Annotated[int | None, Option(min=1, help="Training steps. Default: the preset's.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings that override the preset.")] = None,
    out: Annotated[Path | None, Option(help="The output folder. Default: a new one under runs/.")] = None,
    text_column: Column = None,
    label_column: Column = None,
    source: Source = None,
    target: Target = None,
) -> None:
    """Train one Transformer with several norms, and report their scores and their train/eval gap."""
    from tidnorm.experiments.plan import plan_comparison
    from tidnorm.experiments.presets import read_overrides
    from tidnorm.experiments.results import finished_runs

    overrides = read_overrides(config) if config else {}
    if steps is not None:
        overrides.pop("epochs", None)
    overrides |= given(task=task, norm=norms, placement=placement, preset=preset, steps=steps)
    if out is not None:
        finished_runs(out, plan=None)  # Refuses a taken folder before the data is read.
    reading = given(text_column=text_column, label_column=label_column, source=source, target=target)
    dataset, plan = plan_comparison(data, overrides, seeds, reading)

    from tidnorm.experiments.compare import compare

    compare(dataset, plan, out)
