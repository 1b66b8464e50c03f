"""`tidnorm study`: plan, train what is missing, write the tables."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tidnorm._core.errors import InputError, TidnormError
from tidnorm.experiments.reports.outcomes import Study, run_keys
from tidnorm.experiments.reports.study import print_study, write_study
from tidnorm.experiments.study.execute import Ended, execute
from tidnorm.experiments.study.plan import Job, Planner
from tidnorm.experiments.study.spec import read_spec
from tidnorm.experiments.study.store import Store
from tidnorm.report.terminal import print_text
from tidnorm.report.text import count, number


def run_studies(
    files: Sequence[Path],
    out: Path,
    *,
    data: Path = Path("data"),
    workers: int = 1,
    shard: str = "1/1",
    minutes: float | None = None,
    assignments: Sequence[str] = (),
) -> None:
    """Run the studies in order. Every file and dataset is checked before the first run."""
    index, shards = _parse_shard(shard)
    store, planner = Store(out), Planner(data)
    specs = [read_spec(path, assignments) for path in dict.fromkeys(files)]
    names = [spec.name for spec in specs]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"Two study files are named {name}, and would share a table. Rename one.")
        store.check_free(name)
    plans = {spec.name: planner.add(spec) for spec in specs}
    # Shards divide all the runs, finished or not, so that they agree whenever each starts.
    mine = list(planner.jobs.values())[index - 1 :: shards]
    pending = [job for job in mine if store.read_run(job.key) is None]
    for name, plan in plans.items():
        store.write_plan(name, plan)
    print_text(f"{count(len(mine), 'run')}: {len(mine) - len(pending):,} finished, {len(pending):,} to do.")
    failed = _train(pending, store, workers, minutes)
    for name, plan in plans.items():
        _report(name, plan, store)
    if failed:
        raise TidnormError(
            f"{count(failed, 'run')} failed, as told above. The same command tries them again."
        )


def rebuild_reports(files: Sequence[Path], out: Path) -> None:
    """Write the tables and plots from the stored plans and runs, with no data and no training."""
    store = Store(out)
    for path in dict.fromkeys(files):
        _report(path.stem, store.read_plan(path.stem), store)


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard is {shard!r}. Write I/N with I from 1 to N, as in 2/8.")
    return int(match[1]), int(match[2])


def _train(jobs: list[Job], store: Store, workers: int, minutes: float | None) -> int:
    """Print a line for each run, and return how many failed."""
    failed, told = 0, set()
    try:
        for done, ended in enumerate(execute(jobs, store, workers, minutes), 1):
            print_text(
                f"[{done}/{len(jobs)}] {ended.job.title}: {_result(ended)}", "red" if ended.error else ""
            )
            if ended.error is not None:
                failed += 1
                if ended.error not in told:
                    print_text(ended.error)
                    told.add(ended.error)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"Interrupted. The finished runs are in {store.folder}, and the same command resumes."
        ) from None
    return failed


def _result(ended: Ended) -> str:
    if (run := ended.run) is None:
        return "failed"
    score = "diverged" if run["status"] == "diverged" else f"{run['metric']} {number(run['score'])}"
    return f"{score}, {run['seconds']:.0f} s"


def _report(name: str, plan: dict[str, Any], store: Store) -> None:
    study = Study(plan, {key: run for key in run_keys(plan) if (run := store.read_run(key))})
    write_study(study, store.folder / name)
    print_study(study)
    print_text(f"Wrote {store.folder / name / 'report.html'}")
