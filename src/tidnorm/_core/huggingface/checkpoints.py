"""Keeps the stock `from_pretrained` from opening a model whose norms have been changed.

It would rebuild the LayerNorms and say so in one log line, because it ignores tensors that it does not
know. It does reject a wrong shape, so `save_pretrained` gives some parameters a leading axis of size 1,
which `load_state_dict` takes off again. It also writes the recipe with which `tidnorm.load` opens the folder.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tidnorm._core.errors import TidnormError
from tidnorm._core.files import write_text
from tidnorm._core.huggingface.models import is_model
from tidnorm._core.models import WeakModule
from tidnorm._core.recipes import RECIPE, recipe_text


class _GuardedSave:
    def __init__(self, model: nn.Module, names: set[str]) -> None:
        self.model, self.names = WeakModule(model), names

    def __call__(
        self,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        model = self.model()
        if model is None:
            raise TidnormError(
                "The model was freed before save_pretrained ran. Assign it to a variable, and save that."
            )
        state = model.state_dict() if state_dict is None else state_dict
        marked = {name: tensor[None] if name in self.names else tensor for name, tensor in state.items()}
        # Renamed for older releases, the tensors would be missed when the Trainer resumes.
        options.setdefault("save_original_format", False)
        type(model).save_pretrained(model, save_directory, is_main_process, state_dict=marked, **options)
        if is_main_process:
            write_text(Path(save_directory, RECIPE), recipe_text(model, {}))


def guard_pretrained(model: nn.Module, parameter_names: Iterable[str]) -> None:
    """Guard every Hugging Face model within `model` that holds one of these parameters."""
    wanted = set(parameter_names)
    for prefix, module in model.named_modules():
        if not is_model(module):
            continue
        start = f"{prefix}." if prefix else ""
        names = {name.removeprefix(start) for name in wanted if name.startswith(start)}
        guard = vars(module).get("save_pretrained")
        if isinstance(guard, _GuardedSave):
            guard.names |= names
        elif names:
            vars(module)["save_pretrained"] = _GuardedSave(module, names)
            module.register_load_state_dict_pre_hook(_restore_shapes)


def _restore_shapes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if name in state and state[name].shape == (1, *parameter.shape):
            state[name] = state[name][0]
