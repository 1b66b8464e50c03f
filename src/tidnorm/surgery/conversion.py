"""Shows what `convert` swapped, and which mask each new layer follows."""

import re
from dataclasses import dataclass

from torch import nn

from tidnorm.layers import Norm
from tidnorm.surgery.install import short_name, swapped
from tidnorm.surgery.routing import Site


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
        rows = [("layer", "was", "now", "mask")]
        rows += [(name, swap.was, swap.norm, swap.mask) for name, swap in self.layers.items()]
        rows += [(name, kind, "unchanged", "") for name, kind in self.left.items()]
        cells = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def describe(model: nn.Module) -> Conversion:
    """The swapped norms and those left. A layer's mask is known once it has run in training mode."""
    layers = {
        name: Swap(was.kind, short_name(layer), _mask_of(layer))
        for name, (layer, was) in swapped(model).items()
    }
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
    site = getattr(layer, "mask_source", None)
    if not isinstance(site, Site):
        return "needs none"
    if site.last is not None:
        return site.last.about
    if site.router.mask_function is not None:
        return "the supplied mask"
    expected = (
        f"; expecting {' or '.join(site.expects.masks) or 'the lengths'} of {site.expects.label}"
        if site.expects
        else ""
    )
    return f"not run yet{expected}"
