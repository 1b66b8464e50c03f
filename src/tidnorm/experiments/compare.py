"""Train one model with several norms on one dataset, and report."""

import json
from contextlib import ExitStack
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from tidnorm._core.errors import InputError, TidnormError
from tidnorm.experiments import processes
from tidnorm.experiments.reports.comparison import print_results, write_report
from tidnorm.experiments.results import (
    MODELS,
    REPORT,
    VERSION,
    claim,
    claim_free,
    clear_unfinished,
    write_results,
)
from tidnorm.experiments.run import run
from tidnorm.experiments.settings import Settings
from tidnorm.experiments.tasks import prepare
from tidnorm.formats import Dataset
from tidnorm.report.terminal import print_text
from tidnorm.report.text import count


def compare(dataset: Dataset, plan: list[Settings], out: Path | None = None) -> dict[str, Any]:
    """Make the planned runs, and write results.json, report.html and the models to `out`.

    The same call resumes after an interruption. Without `out`, a new folder is made under `runs`.
    """
    accelerator = processes.start(plan[0])
    prepared = prepare(dataset, plan[0])
    identity = sha256(json.dumps([prepared.digest, [each.identity for each in plan]]).encode()).hexdigest()
    if not processes.all_agree(accelerator, identity):
        raise InputError("The processes have different data or settings. Give each machine the same.")
    sizes = {"train": len(dataset.train), "valid": len(dataset.valid), "test": len(dataset.test)}
    data = {"name": dataset.name, "task": dataset.task, "sizes": sizes, "notes": prepared.notes}
    data["baseline_name"] = prepared.task.baseline_name

    def say(text: str) -> None:
        if accelerator.is_main_process:
            print_text(text)

    def take_folder() -> tuple[Path, list[dict[str, Any]]]:
        if out is None:
            return claim_free(Path("runs", dataset.name), identity, held)
        return claim(out, identity, held)

    def save(complete: bool = False) -> None:
        results["complete"] = complete
        processes.on_main(accelerator, lambda: write_results(folder, results))

    with ExitStack() as held:
        folder, runs = processes.on_main(accelerator, take_folder)
        results = {"version": VERSION, "complete": False, "plan": identity, "data": data, "runs": runs}
        save()
        examples = count(sizes["train"], "training example")
        say(f"{dataset.name}: {dataset.task}, {examples}, {count(len(plan), 'run')}.")
        for note in prepared.notes:
            say(note)
        if runs:
            say(f"Resuming in {folder} after {len(runs)} finished.")
        try:
            for settings in plan[len(runs) :]:
                model = Path(MODELS, f"{settings.norm}-{settings.placement}-{settings.seed}")
                processes.on_main(accelerator, partial(clear_unfinished, folder / model))
                result = run(prepared, settings, folder / model, progress=True)
                saved = settings.save_model and result["status"] == "done"
                runs.append(result | {"model": model.as_posix() if saved else None})
                save()
                say(f"[{len(runs)}/{len(plan)}] {_summary(result)}")
            processes.on_main(accelerator, lambda: write_report(results, folder / REPORT))
        except KeyboardInterrupt:
            raise KeyboardInterrupt(
                f"Interrupted after {len(runs)} of {len(plan)} runs, which {folder} keeps. "
                "The same command goes on from there."
            ) from None
        save(complete=True)
    if accelerator.is_main_process:
        print_results(results)
    say(f"Report: {folder / REPORT}")
    accelerator.end_training()
    if failed := [result for result in runs if result["status"] != "done"]:
        raise TidnormError(f"{len(failed)} of {len(runs)} runs diverged. {failed[0]['message']}")
    return results


def _summary(result: dict[str, Any]) -> str:
    name = f"{result['norm']}, {result['placement']}, seed {result['seed']}"
    if result["status"] != "done":
        return f"{name}: diverged. {result['message']}"
    return f"{name}: {result['metric']} {result['score']:.2f} in {result['seconds']:.0f} s"
