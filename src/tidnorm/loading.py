"""Opens any saved model, those of `tidnorm compare` included."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from tidnorm import storage

if TYPE_CHECKING:
    from tidnorm.experiments.trained import Trained
    from tidnorm.integrations.transformers.saved import Source


def load(folder: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Read what `save` wrote, and return the model in eval mode.

    Args:
        model: A fresh instance, as it was before `convert` or after, which is changed in place. A Hugging
            Face model, or one from `tidnorm compare`, needs none: it is rebuilt on the CPU.
    """
    if model is None and storage.needs_instance(folder) and Path(folder, "task.json").is_file():
        return open_model(folder).model  # type: ignore[union-attr]
    return storage.load(folder, model)


def open_model(source: str | os.PathLike[str]) -> "Trained | Source":
    """For the commands: either kind can `predict`, and gives its `export_inputs` and `diagnosis_inputs`."""
    # Each is slow to import, and a command needs only one.
    if Path(source, "task.json").is_file():
        from tidnorm.experiments.trained import load_trained

        return load_trained(source)
    from tidnorm.integrations.transformers.saved import Source

    return Source(source)
