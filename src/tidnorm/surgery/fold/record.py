"""What folding did to a model: as a report, and as plain data from which `load` repeats it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from tidnorm.errors import InputError
from tidnorm.surgery.fold.guard import Guard, Wiring
from tidnorm.surgery.fold.modules import Absorbed, Layout, ScaleShift, StandIn
from tidnorm.surgery.fold.rewrite import add_bias
from tidnorm.surgery.install import disable_fused_paths, remove_routing
from tidnorm.surgery.pretrained_guard import guard_pretrained

_ATTRIBUTE = "_tidnorm_folding"


@dataclass
class FoldReport:
    """The outcome of `fold`.

    Attributes:
        removed: The norms that now cost nothing.
        left: Why each other norm is still a multiply-add, or still a norm.
        error: The relative L2 distance from the original's output on the example.
        notes: What else to know before deploying.
    """

    removed: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    error: float = 0.0
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        total = len(self.removed) + len(self.left)
        head = (
            f"Removed {len(self.removed)} of {total} norms; the example's output moved by {self.error:.1e}."
        )
        return "\n".join([head, *(f"  {name}: {why}" for name, why in self.left.items()), *self.notes])


@dataclass
class Folding:
    """Kept on a folded model."""

    report: FoldReport
    biases: list[str]  # The modules that gained one.
    entries: list[str]  # The modules that take and return true values, with rescaled ones inside.
    wiring: Wiring
    switches: list[str]
    untied: bool

    def attach(self, model: nn.Module) -> None:
        setattr(model, _ATTRIBUTE, self)
        if self.untied:
            _forget_ties(model)
        if self.wiring:
            Guard(model, self.wiring, self.switches).install(self.entries)
        guard_pretrained(model, dict(model.named_parameters()))


def foldings(model: nn.Module) -> dict[str, Folding]:
    """The parts of a model that came from `fold`, by name."""
    return {name: vars(part)[_ATTRIBUTE] for name, part in model.named_modules() if _ATTRIBUTE in vars(part)}


def fold_report(model: nn.Module) -> FoldReport:
    """What `fold` removed from this model, and what it left and why."""
    if "" not in (found := foldings(model)):
        raise InputError(
            f"This {type(model).__name__} is not folded. Pass the model that tidnorm.fold returned."
        )
    return found[""].report


def put(model: nn.Module, stand_ins: dict[str, StandIn]) -> None:
    """Replace the named modules, under every name they have."""
    by_id = {id(model.get_submodule(name)): stand_in.eval() for name, stand_in in stand_ins.items()}
    for parent in list(model.modules()):
        for key, child in parent._modules.items():
            parent._modules[key] = by_id.get(id(child), child)
    disable_fused_paths(model)


def describe(model: nn.Module) -> dict[str, Any]:
    """The folded parts of a model, as plain data."""
    described = {}
    for name, folding in foldings(model).items():
        stand_ins = (part for part in model.get_submodule(name).modules() if isinstance(part, StandIn))
        norms = {module.name: _describe_stand_in(module) for module in stand_ins}
        described[name] = {"norms": norms, **asdict(folding)}
    return described


def replay(model: nn.Module, described: dict[str, Any]) -> None:
    """Give a fresh model the structure of the folded one, ready for its weights."""
    for name, data in described.items():
        part = model.get_submodule(name)
        remove_routing(part)
        put(part, {key: _build_stand_in(key, **norm) for key, norm in data["norms"].items()})
        for module in data["biases"]:
            add_bias(part.get_submodule(module))
        plain = {key: value for key, value in data.items() if key not in ("norms", "report")}
        Folding(FoldReport(**data["report"]), **plain).attach(part)


def _describe_stand_in(module: StandIn) -> dict[str, Any]:
    own = {"width": len(module.scale)} if isinstance(module, ScaleShift) else {"onward": module.onward}
    return asdict(module.layout) | own


def _build_stand_in(name: str, channels_first: bool, contiguous: bool, **own: Any) -> StandIn:
    return (ScaleShift if "width" in own else Absorbed)(name, Layout(channels_first, contiguous), **own)


def _forget_ties(model: nn.Module) -> None:
    """Hugging Face's `tie_weights` would otherwise put the embedding back over the folded head.

    The config's flag is left alone, because some models scale their output by it.
    """
    for module in model.modules():
        if hasattr(module, "_tied_weights_keys"):
            vars(module).update(_tied_weights_keys={}, all_tied_weights_keys={})
