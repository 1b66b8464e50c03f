"""Opens any saved model, those of `tidnorm compare` included."""

from torch import nn

from tidnorm.surgery.storage import folder as storage


def load(folder: storage.Folder, model: nn.Module | None = None) -> nn.Module:
    """Read what `save` wrote, and return the model in eval mode.

    Args:
        model: A fresh instance, as it was before `convert` or after, which is changed in place. A Hugging
            Face model, or one from `tidnorm compare`, needs none: it is rebuilt on the CPU.
    """
    if model is None and storage.is_experiment(folder):
        from tidnorm.experiments.trained import is_trained, load_trained  # Slow, and seldom needed.

        if is_trained(folder):
            return load_trained(folder).model
    return storage.load(folder, model)
