"""From the options of `tidnorm compare` to a dataset and the settings of each run, without loading torch."""

from pathlib import Path
from typing import Any

from tidnorm._core.errors import InputError
from tidnorm.experiments.presets import DEFAULT_NORMS, settings_for
from tidnorm.experiments.readers import read_dataset
from tidnorm.experiments.settings import Settings
from tidnorm.formats import Dataset
from tidnorm.formats.docstrings import docstring_dataset


def plan_comparison(
    data: Path | None, overrides: dict[str, Any], seeds: int, reading: dict[str, str]
) -> tuple[Dataset, list[Settings]]:
    """Of the `overrides`, `norm` and `placement` may list several. `reading` goes to the reader."""
    overrides = dict(overrides)
    task, preset = overrides.pop("task", None), overrides.pop("preset", "tiny")
    norms = _listed("norm", overrides.pop("norm", DEFAULT_NORMS))
    placements = _listed("placement", overrides.pop("placement", "post"))
    # Reading can take a while, so first check what does not depend on the task.
    early = {name: overrides[name] for name in ("seed", "image_size", "patch_size") if name in overrides}
    first = settings_for(task or "image", preset, **early)
    overrides.pop("seed", None)

    if data is not None:
        dataset = read_dataset(data, task, image_size=first.image_size, **reading)
    elif task not in (None, "tag") or reading:
        option = (
            f"--task {task}" if task not in (None, "tag") else f"--{next(iter(reading))}".replace("_", "-")
        )
        raise InputError(f"{option} needs a DATA path: the built-in data is for tagging and has no files.")
    else:
        dataset = docstring_dataset()
    return dataset, [
        settings_for(dataset.task, preset, **overrides, norm=norm, placement=placement, seed=seed)
        for seed in range(first.seed, first.seed + seeds)
        for placement in placements
        for norm in norms
    ]


def _listed(setting: str, value: Any) -> list[str]:
    names = [
        str(name).strip().lower() for name in (value if isinstance(value, list) else str(value).split(","))
    ]
    names = [name for name in dict.fromkeys(names) if name] or [""]
    for name in names:
        settings_for("tag", **{setting: name})
    return names
