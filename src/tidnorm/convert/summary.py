"""Shows what `convert` swapped, and which mask each new layer follows."""

import re
from dataclasses import dataclass

from torch import nn

from tidnorm.convert.install import Origin, short_name
from tidnorm.layers import Norm
from tidnorm.report.table import Table


@dataclass(frozen=True)
class Swap:
    was: str  # The class of the module that was replaced.
    norm: str  # The short name of the new layer.
    mask: str  # What it followed in its last training call, in words.


@dataclass(frozen=True)
class Conversion:
    layers: dict[str, Swap]
    left: dict[str, str]  # The class of each other module that looks like a norm.

    def __str__(self) -> str:
        rows = [(name, swap.was, swap.norm, swap.mask) for name, swap in self.layers.items()]
        rows += [(name, kind, "unchanged", "") for name, kind in self.left.items()]
        return Table(["layer", "was", "now", "mask"], rows, text_columns=4).plain()


def describe(model: nn.Module) -> Conversion:
    """The swapped norms and those left. A layer's mask is known once it has run in training mode."""
    swapped = ((name, origin, model.get_submodule(name)) for name, origin in Origin.all_in(model).items())
    layers = {name: Swap(origin.kind, short_name(layer), _mask_of(layer)) for name, origin, layer in swapped}
    return Conversion(layers, {name: kind for name, kind in left_norms(model).items() if name not in layers})


def left_norms(model: nn.Module) -> dict[str, str]:
    """Leaf modules that are called a norm and are not tidnorm's."""
    return {
        name: type(module).__name__
        for name, module in model.named_modules()
        if any(re.search(r"Norm(?![a-z])", kind.__name__) for kind in type(module).__mro__)
        and not isinstance(module, Norm)
        and "parametrizations" not in name.split(".")
        and next(module.children(), None) is None
    }


def _mask_of(layer: nn.Module) -> str:
    source = getattr(layer, "mask_source", None)
    if source is None:
        return "needs none"
    return source.about or ("not run yet" if source.routing.function is None else "the supplied mask")
