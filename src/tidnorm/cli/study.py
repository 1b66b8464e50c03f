"""`tidnorm study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def study(
    files: Annotated[list[Path], Argument(help="Study files, run in this order.", metavar="STUDY.toml...")],
    data: Annotated[Path, Option(help="The folder that holds the datasets.")] = Path("data"),
    out: Annotated[Path, Option(help="Where runs and tables go.")] = Path("tidnorm-study"),
    workers: Annotated[int, Option(min=1, max=1024, help="Processes that train side by side.")] = 1,
    shard: Annotated[str, Option(metavar="I/N", help="Do only part I of N, as in a job array.")] = "1/1",
    minutes: Annotated[float | None, Option(min=0, help="Stop training after this long.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Replace an entry of the files.")
    ] = None,
    report_only: Annotated[
        bool, Option("--report-only", help="Rebuild tables and plots from stored runs, without the data.")
    ] = False,
) -> None:
    """Run many comparisons and write one table. Finished runs are kept, so the same command resumes."""
    from tidnorm.experiments.study.command import rebuild_reports, run_studies

    if report_only:
        rebuild_reports(files, out)
    else:
        run_studies(
            files,
            out,
            data=data,
            workers=workers,
            shard=shard,
            minutes=minutes,
            assignments=assignments or (),
        )
