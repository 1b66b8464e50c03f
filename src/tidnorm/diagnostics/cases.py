"""A user's batch, made ready to be run many times."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm.batches import Batch, accepted, arguments, check_iterable, device_of
from tidnorm.diagnostics.padding import Masks, find_masks
from tidnorm.errors import MaskError

MaskFn = Callable[[Any], Tensor]

SAMPLE_SIZE = 12  # Batches kept for the experiments.

# Names in `Case.masks` for those that come from no argument.
GIVEN_MASK = "mask_fn"
LAYER_MASK = "the last norm's mask"


@dataclass(frozen=True, eq=False)
class Case:
    batch: Batch  # As the user's functions get it: whole, and on the model's device.
    inputs: dict[str, Any]  # What the model takes, by name, the positional arguments first.
    positional: int
    masks: Masks

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.inputs.items() if isinstance(value, Tensor)}


class Sample:
    """A random sample of a stream, because the first batches of sorted data are not typical."""

    def __init__(self, cases: Iterable[Case] = ()) -> None:
        self.cases: list[Case] = []
        self.seen = 0
        self._random = random.Random(0)
        for case in cases:
            self.offer(case)

    def offer(self, case: Case) -> None:
        self.seen += 1
        if len(self.cases) < SAMPLE_SIZE:
            self.cases.append(case)
        elif (slot := self._random.randrange(self.seen)) < SAMPLE_SIZE:
            self.cases[slot] = case


def read_cases(model: nn.Module, batches: Iterable[Batch], mask_fn: MaskFn | None = None) -> Iterator[Case]:
    check_iterable(batches)
    device, pad_ids = device_of(model), _pad_ids(model)
    on_cpu = device is None or device.type == "cpu"
    forward = signature(model.forward).parameters
    names = [name for name, parameter in forward.items() if parameter.kind < Parameter.VAR_POSITIONAL]
    encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    for batch in batches:
        args, kwargs = arguments(batch, None if on_cpu else device)
        inputs = {names[i] if i < len(names) else f"argument {i}": value for i, value in enumerate(args)}
        inputs |= kwargs
        tensors = {
            "decoder_labels" if name == "labels" and encoder_decoder else name: value
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }
        if not on_cpu:
            batch = args[0] if isinstance(batch, Tensor) else kwargs or args
        masks = find_masks(tensors, pad_ids)
        if mask_fn is not None:
            masks = {GIVEN_MASK: _checked(mask_fn(batch), device)} | masks

        # What the model has no parameter for, such as a DataLoader's labels, is for `loss_fn` alone.
        args, kwargs = accepted(forward, args, kwargs)
        taken = [*list(inputs)[: len(args)], *kwargs]
        yield Case(batch, {name: inputs[name] for name in taken}, len(args), masks)


def _pad_ids(model: nn.Module) -> list[int]:
    ids = [module.padding_idx for module in model.modules() if isinstance(module, nn.Embedding)]
    ids.append(getattr(getattr(model, "config", None), "pad_token_id", None))
    return [pad_id for pad_id in dict.fromkeys(ids) if isinstance(pad_id, int)]


def _checked(mask: object, device: torch.device | None) -> Tensor:
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.dtype != torch.bool:
        got = f"{mask.dtype} {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise MaskError(
            f"mask_fn must return a boolean (batch, time) tensor, True on real tokens, not {got}."
        )
    return mask.to(device)
