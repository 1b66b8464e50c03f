"""Trials on a call's tokens: which rows they reach, and what the model compares them with."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tidnorm.surgery.routing import trials
from tidnorm.surgery.routing.calls import Call, Path
from tidnorm.surgery.routing.layouts import Layout

AS_GIVEN = Layout(0, 1)
_COMPARISONS = {"eq": 0, "ne": 0, "gt": 0, "le": 0, "ge": -1, "lt": -1}  # And the filler's offset.


def causal_axis(call: Call, path: Path) -> int | None:
    """The axis of these ids along which early tokens reach late ones, and late ones no others."""

    def is_causal(time: int) -> bool:
        late = torch.zeros_like(call.tensors[path], dtype=torch.bool)
        late.movedim(time, 1)[0, late.shape[time] // 2 :] = True
        share = trials.own_share(late)
        stays = max(reach(call, path, late), default=1.0) <= share
        return stays and max(reach(call, path, late.flip(time)), default=0.0) > share

    if ("causal", path) not in call.memo:
        call.memo["causal", path] = next(filter(is_causal, (1, 0)), None)
    return call.memo["causal", path]


def reach(
    call: Call, path: Path, chosen: Tensor, given: dict[Path, Tensor] | None = None, *, embedded: bool = False
) -> list[float]:
    """How much of each norm's input and each output moves with the chosen tokens. Empty if it cannot run.

    With `embedded` the tokens stay as they are, and their embeddings change.
    """
    given = given or {}
    tokens = given.get(path, call.tensors[path])
    before = trials.observe(call, given)
    with _Nudge(tokens, chosen) if embedded else nullcontext():
        changed = {} if embedded else {path: trials.disturb(tokens, chosen, AS_GIVEN)}
        after = trials.observe(call, given | changed)
    return [] if before is None or after is None else trials.moved_shares(before, after)


class _Nudge(TorchFunctionMode):
    """Changes the chosen rows of what an embedding or a linear map makes of `tokens`."""

    def __init__(self, tokens: Tensor, chosen: Tensor) -> None:
        super().__init__()
        self.views = [(tokens, chosen), (tokens.transpose(0, 1), chosen.T)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if args and func in (torch.nn.functional.embedding, torch.nn.functional.linear):
            for tokens, chosen in self.views:
                if torch.equal(args[0].to(tokens.device), tokens):
                    return trials.disturb(output, chosen, AS_GIVEN)
        return output


class Constants(TorchFunctionMode):
    """Notes the numbers that tensors are compared with, and the labels that losses ignore."""

    def __init__(self) -> None:
        super().__init__()
        self.compared: list[tuple[int, float]] = []  # Each with the size of the tensor.
        self.ignored: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name in ("cross_entropy", "nll_loss") and "ignore_index" in kwargs:
            self.ignored.add(kwargs["ignore_index"])
        elif name in ("bool", "any", "sign") and args:
            self.compared.append((args[0].numel(), 0))
        elif name in _COMPARISONS and len(args) == 2 and isinstance(args[0], Tensor):
            value = args[1].item() if isinstance(args[1], Tensor) and args[1].numel() == 1 else args[1]
            if isinstance(value, int | float):
                self.compared.append((args[0].numel(), value + _COMPARISONS[name]))
        return func(*args, **kwargs)


def constants(call: Call) -> Constants:
    if "constants" not in call.memo:
        with Constants() as call.memo["constants"]:
            trials.observe(call, {})
    return call.memo["constants"]
