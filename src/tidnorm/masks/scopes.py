"""The modules whose calls are watched, because their arguments may tell of padding."""

import inspect
from collections.abc import Iterable

from torch import Tensor, nn

from tidnorm._core.batches import positional_names
from tidnorm._core.huggingface import models as huggingface
from tidnorm._core.models import library_of
from tidnorm.masks import names


class Scope:
    """What is known of a module before it is called."""

    def __init__(self, name: str, module: nn.Module) -> None:
        parameters = inspect.signature(type(module).forward).parameters
        self.is_root, self.library = not name, library_of(module)
        # The blocks of a stack share a label, and so can share a compiled graph.
        self.label = ".".join(part for part in name.split(".") if not part.isdigit()) or type(module).__name__
        self.positional = positional_names(type(module).forward)[1:]
        self.masks = [key for key in parameters if self.may_be_mask(key) or names.is_lengths(key)]
        is_words = not names.is_annotation(name)
        self.padding_idx = module.padding_idx if is_words and isinstance(module, nn.Embedding) else None
        self.shows_mask = bool(self.masks) or self.padding_idx is not None

        self.is_pretrained = self.library == "transformers" and huggingface.is_model(module)
        self.pad_token_id = huggingface.setting(module, "pad_token_id")
        ends = [huggingface.setting(module, key) for key in ("bos_token_id", "eos_token_id")]
        self.pad_is_real = self.pad_token_id in [
            end for ids in ends for end in (ids if isinstance(ids, list) else [ids])
        ]
        self.is_causal = huggingface.is_causal(module)
        self.takes_images = self.library == "transformers" and "pixel_values" in parameters
        self.takes_no_text = (self.is_pretrained or self.takes_images) and "input_ids" not in parameters

        inner = dict(module.named_modules())
        self.has_images = any(isinstance(part, nn.Conv2d | nn.Conv3d) for part in inner.values())
        self.expects_padding = any(
            parameters[key].default is inspect.Parameter.empty for key in self.masks
        ) or (not self.has_images and any(isinstance(part, nn.Embedding) for part in inner.values()))
        stated = {getattr(part, "batch_first", None) for part in inner.values()} - {None}
        self.time_first: bool | None = False in stated if stated else None
        if self.library == "transformers":
            self.time_first = huggingface.is_time_first(module)
        sides = {self.side_of(key) for key, part in inner.items() if "Norm" in type(part).__name__}
        self.is_two_sided = sides >= {True, False}

    def may_be_mask(self, name: str) -> bool:
        if self.library is None:
            return names.is_mask(name)
        # A library's layer never normalises the memory that it attends to.
        other = name.startswith(("memory", "encoder", "cross", "global", "pixel"))
        return name.endswith("attention_mask" if self.library == "transformers" else "mask") and not other

    def is_bypassed(self, called: list["Scope"], x: Tensor) -> bool:
        """Whether a norm within this module was reached past its hooks, and past every other mask."""
        told = [scope for scope in called if scope is self or scope.masks or not self.expects_padding]
        return not told and x.dim() > 2

    def side_of(self, path: str) -> bool | None:
        """Whether the module at this path is in the decoder. None if its name does not tell."""
        parts = [part for part in path.split(".") if names.is_source(part) != names.is_target(part)]
        sides = {names.is_target(part) for part in (parts[:1] if self.library else parts)}
        return sides.pop() if len(sides) == 1 else None


def find_scopes(model: nn.Module, norms: Iterable[nn.Module]) -> dict[nn.Module, Scope]:
    """The modules that hold a norm, and those that may see a mask which no other does."""
    routed, scopes = set(norms), dict[nn.Module, Scope]()

    def visit(name: str, module: nn.Module, outer: Scope | None, repeated: bool) -> None:
        if module in routed or module in scopes:
            return
        holds_norms = not routed.isdisjoint(module.modules())
        within_library = (
            outer is not None and outer.library is not None and (outer.masks or outer.is_pretrained)
        )
        if type(module).forward is not nn.Module.forward and (holds_norms or not within_library):
            scope = Scope(name, module)
            if outer is not None and outer.library == "transformers" and scope.library is not None:
                # There a block's mask is always derived from its stack's.
                watched = not repeated and bool(scope.masks or scope.takes_no_text)
            else:
                watched = holds_norms or scope.shows_mask
            if watched:
                scopes[module] = outer = scope
                repeated = False
        repeated = repeated or isinstance(module, nn.ModuleList | nn.Sequential)
        for key, child in module.named_children():
            visit(f"{name}.{key}" if name else key, child, outer, repeated)

    visit("", model, None, False)
    return scopes
