"""One norm's end of the routing: the function that it asks for its mask."""

from fnmatch import fnmatchcase
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tidnorm._core.errors import MaskError, MaskMisfitError, TidnormError
from tidnorm._core.internals import despite_checkpoint, learning, recomputing
from tidnorm.layers import Norm
from tidnorm.masks import checks
from tidnorm.masks.advice import way_out
from tidnorm.masks.calls import Call, Routing
from tidnorm.masks.conventions import Mask
from tidnorm.masks.layouts import spread
from tidnorm.masks.matching import Match, Reading, match, match_supplied
from tidnorm.masks.passes import Use, check_repeated
from tidnorm.masks.refusals import doubts
from tidnorm.masks.scopes import Scope


class Found(NamedTuple):
    real: Tensor | None  # Shaped as the rows. None if all are real.
    reading: Reading
    rivals: list[Tensor]  # What the other readings would give, if sizes alone do not settle it.


class MaskSource:
    def __init__(self, routing: Routing, name: str, norm: nn.Module) -> None:
        self.routing, self.name, self.norm = routing, name, norm
        self.sides: dict[str, bool] = {}  # By each encoder-decoder around the norm: is it in the decoder?
        self.entry: Scope | None = None  # The module around the norm that has to be called.
        self.about: str | None = None  # What it followed last.
        self.settled: tuple[str, Any] | None = None  # The same, from a batch whose sizes left no doubt.
        self._unwatched: Found | None = None
        self._repeats, self._watched = 1, 0

    def __call__(self, x: Tensor) -> Tensor | None:
        """The mask for `x`, channels last: True on real tokens, or None if all are."""
        traced = is_dynamo_compiling()
        if not traced and recomputing() and (use := self.routing.passes.recall(self, self.name)) is not None:
            return use.mask
        # A rank may have no sequences, and a frozen layer takes no statistics.
        if 0 in x.shape[:-1] or (traced and getattr(self.norm, "known_frozen", False)):
            return None
        try:
            found = self.find(x)
            if traced or learning():
                self._count_use(found, x)
        except TidnormError:
            if traced or not getattr(self.norm, "frozen", False):
                raise
            self.about = "no mask: frozen"
            return None
        return found.real

    def find(self, x: Tensor) -> Found:
        top, rows = self.routing.top, x.shape[:-1]
        chain = [] if top is None else top.chain()
        pattern = self._pattern(chain)
        if is_dynamo_compiling() or top is None:
            found = self._read(self._match(chain, pattern, x), chain, x)
        elif top.thread not in (None, get_ident()):
            raise MaskError(f"{self.name} runs in two threads at once. Give each its own copy of the model.")
        else:
            key = rows, x.stride()[:-1], x.device, pattern, id(top.finished), *self.sides.values()
            found = top.found.get(key, ())
            if not found:
                matched = self._match(chain, pattern, x)
                found = self._read(matched, chain, x)
                top.found[key] = found if len(matched.readings) < 2 else ()
        despite_checkpoint(self._remember, found, [] if pattern else chain, rows)
        return found

    def watch(self, y: Tensor) -> None:
        """Have the first backward passes check the mask, by the gradient of the norm's output."""
        found, self._unwatched = self._unwatched, None
        if found is not None and found.real is not None and y.requires_grad:
            self._watched += 1
            message = (
                f"{self.name} follows {found.reading.about}, but the loss depends on what that calls "
                "padding, and would not if it were inverted or transposed. Pass a mask= function that "
                "returns a (batch, time) tensor, True on real tokens."
            )
            y.register_hook(partial(checks.check_gradient, found.real, found.rivals, message))

    def _remember(self, found: Found, chain: list[Call], rows: torch.Size) -> None:
        self.about = found.reading.about
        if not found.rivals:
            self.settled = self.about, found.reading.layout
        for call in chain if found.reading.mask is None else ():
            call.unmasked.append((self, rows))

    def _pattern(self, chain: list[Call]) -> str | None:
        """The key under which the user's function gives this norm's mask."""
        if self.routing.function is None:
            return None
        if not (chain and chain[-1].scope.is_root):
            raise MaskError(
                f"{self.name} ran outside a call of the converted model, so the mask function was not asked. "
                "Call model(...), not its forward or one of its parts."
            )
        patterns = tuple(chain[-1].supplied(self.routing.function))
        return "*" if patterns == ("*",) else _first_match(self.name, patterns)

    def _match(self, chain: list[Call], pattern: str | None, x: Tensor) -> Match:
        if not (is_dynamo_compiling() or (chain and chain[-1].scope.is_root)) and recomputing():
            raise MaskError(
                f"{self.name} is being recomputed for a forward pass whose mask is gone. Keep that pass's "
                "output until its backward, and do not nest reentrant checkpoints. With torch.compile, "
                "compile around each checkpoint, with no graph break inside it."
            )
        if pattern is None:
            matched = match(chain, self.sides, x) if chain else Match([])
        else:
            matched = match_supplied(chain, chain[-1].supplied(self.routing.function)[pattern], x)
        if (unknown := matched.unknown) is not None:
            raise MaskError(
                f"{self.name} cannot tell how to read {unknown.about}, which follows no convention that "
                f"tidnorm knows. {way_out(chain[-1], self.routing.sides)}"
            )
        if (misfit := matched.misfit) is not None and not _is_gathered(x, misfit):
            raise MaskMisfitError(
                f"{self.name} got input {tuple(x.shape)} but {misfit.about} is {tuple(misfit.real.shape)}. "
                "Leave the layer out with include=, or give it its own mask or None, as in "
                f"mask=lambda *args, **kwargs: {{{self.name!r}: ...}}"
            )
        if (
            not matched.readings
            and self.entry is not None
            and self.entry.is_bypassed([c.scope for c in chain], x)
        ):
            raise MaskError(
                f"{self.name} ran outside a call of {self.entry.label}, so its padding cannot be seen. Call "
                "that module, not its forward or another method, or convert only the part that you call."
            )
        return matched

    def _read(self, matched: Match, chain: list[Call], x: Tensor) -> Found:
        readings, rows = matched.readings or [Reading(None)], x.shape[:-1]
        if len(readings) > 1:
            readings = [r for r in readings if (r.about, r.layout) == self.settled][:1] or readings
        reals = [
            x.new_ones(rows, dtype=torch.bool)
            if mask is None
            else spread(mask.real.to(x.device), layout, rows)
            for mask, layout in (readings if len(readings) > 1 or readings[0].mask else ())
        ]
        real = reals[0].contiguous() if reals else None
        for check, tensors, cause, argument in doubts(matched, readings[0], [] if matched.certain else reals):
            root, checker = chain[-1], self.routing.checker
            if check != "differ" and check + argument in root.checked:
                continue
            despite_checkpoint(root.checked.add, check + argument)
            if is_dynamo_compiling():
                # Without the name, the blocks of a stack compile to one graph.
                message = f"A norm {cause}. {way_out(root, {}, '<code>', argument)}"
                passed = checker.require(check, tensors, message, argument).to(x.device)
                real = passed.expand(rows) if real is None else real & passed
            elif (seen := checker.run(check, tensors, argument)) is not None:
                raise MaskError(f"{self.name} {cause}. {way_out(root, self.routing.sides, seen)}")
        return Found(real, readings[0], reals[1:])

    def _count_use(self, found: Found, x: Tensor) -> None:
        if (top := self.routing.top) is None or not isinstance(self.norm, Norm):
            return
        chain, mask, traced = top.chain(), found.reading.mask, is_dynamo_compiling()
        if traced and chain[-1].thread is not None:  # A part compiled alone must not depend on its place.
            return
        use = Use(None if traced else found.real, [call.span for call in chain], mask and mask.source.tensor)
        uses = despite_checkpoint(chain[-1].add_use, self, use)
        if not traced and mask and not mask.library and self._watched < checks.EARLY_PASSES:
            self._unwatched = found
        if len(uses) > self._repeats:
            check_repeated(self.name, self.norm, x, uses)
            if not traced:
                self._repeats = len(uses)


def _is_gathered(x: Tensor, mask: Mask) -> bool:
    """Whether the model has itself picked out the real tokens."""
    return x.dim() == 2 and (is_dynamo_compiling() or len(x) == int(mask.real.sum()))


@torch.compiler.assume_constant_result
def _first_match(name: str, patterns: tuple[str, ...]) -> str | None:
    return next((pattern for pattern in patterns if fnmatchcase(name, pattern)), None)
