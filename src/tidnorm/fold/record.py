"""What folding did to a model: as a report, and as plain data from which `load` repeats it."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from tidnorm._core.errors import InputError
from tidnorm._core.huggingface.checkpoints import guard_pretrained
from tidnorm._core.huggingface.models import forget_ties
from tidnorm._core.models import replace_modules
from tidnorm._core.recipes import Record
from tidnorm.fold.guard import Wiring, guard
from tidnorm.fold.modules import Absorbed, Layout, ScaleShift, StandIn
from tidnorm.fold.rewrite import add_bias
from tidnorm.masks import routers


@dataclass
class FoldReport:
    """The outcome of `fold`.

    Attributes:
        removed: The norms that now cost nothing, or only their clamp.
        left: Why each other norm is still a multiply-add, or still a norm.
        error: The relative L2 distance from the original's output on the example.
        notes: What else to know before deploying.
        clamps: The norms whose clamp stays, as one `torch.clamp`.
    """

    removed: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    error: float = 0.0
    notes: list[str] = field(default_factory=list)
    clamps: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        total = len(self.removed) + len(self.left)
        head = (
            f"Removed {len(self.removed)} of {total} norms; the example's output moved by {self.error:.1e}."
        )
        head += f" Clamps that stay: {len(self.clamps)}." * bool(self.clamps)
        return "\n".join([head, *(f"  {name}: {why}" for name, why in self.left.items()), *self.notes])


@dataclass
class Folding(Record):
    """Kept on a folded model."""

    section = "folding"
    report: FoldReport
    biases: list[str]  # The modules that gained one.
    entries: list[str]  # The modules that take and return true values, with rescaled ones inside.
    wiring: Wiring
    switches: list[str]
    untied: bool

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        if self.untied:
            forget_ties(model)
        if self.wiring:
            guard(model, self.entries, self.wiring, self.switches)
        guard_pretrained(model, dict(model.named_parameters()))

    def describe(self, module: nn.Module) -> dict[str, Any]:
        stand_ins = (part for part in module.modules() if isinstance(part, StandIn))
        return {"norms": {part.name: _describe_stand_in(part) for part in stand_ins}, **asdict(self)}


def fold_report(model: nn.Module) -> FoldReport:
    """What `fold` removed from this model, and what it left and why."""
    if "" not in (found := Folding.all_in(model)):
        raise InputError(
            f"This {type(model).__name__} is not folded. Pass the model that tidnorm.fold returned."
        )
    return found[""].report


def put(model: nn.Module, stand_ins: dict[str, StandIn]) -> None:
    """Replace the named norms, and take off the hooks that brought them their masks."""
    for router in routers(model):
        router.remove(model)
    replace_modules(model, {name: stand_in.eval() for name, stand_in in stand_ins.items()})


def replay(model: nn.Module, described: dict[str, Any]) -> None:
    """Give a fresh model the structure of the folded one, ready for its weights."""
    for name, data in described.items():
        part = model.get_submodule(name)
        put(part, {key: _build_stand_in(key, **norm) for key, norm in data["norms"].items()})
        for module in data["biases"]:
            add_bias(part.get_submodule(module))
        plain = {key: value for key, value in data.items() if key not in ("norms", "report")}
        Folding(FoldReport(**data["report"]), **plain).attach(part)


def _describe_stand_in(module: StandIn) -> dict[str, Any]:
    own = {"width": len(module.scale)} if isinstance(module, ScaleShift) else {"onward": module.onward}
    return asdict(module.layout) | own | ({"clamped": module.bounds.shape[1]} if module.clamps else {})


def _build_stand_in(
    name: str, channels_first: bool, contiguous: bool, clamped: int = 0, **own: Any
) -> StandIn:
    stand_in = (ScaleShift if "width" in own else Absorbed)(name, Layout(channels_first, contiguous), **own)
    return stand_in.clamped_to(torch.zeros(2, clamped) if clamped else None)
