"""A user's batch, made ready to be run many times."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch, Inputs, arguments, check_iterable, inputs_for
from tidnorm._core.errors import MaskError
from tidnorm._core.models import device_of
from tidnorm._core.tensors import map_tensors
from tidnorm.masks import MaskFunction, names, routers
from tidnorm.masks.calls import Call
from tidnorm.masks.scopes import Scope

SAMPLE_SIZE = 12  # Batches kept for the experiments.
LAYER_MASK = "the last norm's"  # A name in `Case.masks`.


@dataclass(frozen=True, eq=False)
class Case:
    batch: Batch  # As `loss_fn` gets it: whole, and on the model's device.
    inputs: Inputs
    function: MaskFunction | None
    masks: dict[str, Tensor]  # (batch, time), True on real tokens.

    def content(self) -> dict[str, Tensor]:
        """The arguments that hold the data itself, rather than describing its layout."""
        tensors = self.inputs.tensors().items()
        return {
            name: x
            for name, x in tensors
            if x.ndim > 1 and x.dtype != torch.bool and not names.is_layout(name)
        }

    def masks_for(self, is_target: bool) -> list[Tensor]:
        """Those of that side first."""
        order = sorted(self.masks, key=lambda name: (names.is_target(name) != is_target, name != LAYER_MASK))
        return [self.masks[name] for name in order]


def read_cases(
    model: nn.Module,
    batches: Iterable[Batch],
    mask: MaskFunction | None,
    mask_fn: Callable[[Any], Tensor] | None = None,
) -> Iterator[Case]:
    check_iterable(batches)
    scope, device = Scope("", model), device_of(model)
    function = mask or next((router.function for router in routers(model) if router.model() is model), None)
    for batch in batches:
        if device.type != "cpu":
            args, kwargs = map_tensors(lambda tensor: tensor.to(device), arguments(batch))
            batch = args[0] if isinstance(batch, Tensor) else kwargs or args
        if mask_fn is not None:
            function = _returning(mask_fn(batch))
        inputs = inputs_for(model, batch)
        masks = Call(scope, *inputs.split(), None).tables(function)
        yield Case(batch, inputs, function, {name: table.to(device) for name, table in masks.items()})


def _returning(mask: object) -> MaskFunction:
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.dtype != torch.bool:
        got = f"{mask.dtype} {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise MaskError(
            f"mask_fn must return a boolean (batch, time) tensor, True on real tokens, not {got}."
        )
    return lambda *_, **__: mask
