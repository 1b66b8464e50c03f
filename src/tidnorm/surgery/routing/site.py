"""One norm's end of the routing: the function that it asks for its mask."""

from threading import get_ident
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tidnorm.errors import MaskError, TidnormError
from tidnorm.layers import Norm
from tidnorm.layers.history import learning, recomputing
from tidnorm.surgery.routing.calls import Call, Scope
from tidnorm.surgery.routing.choice import UNPADDED, WAY_OUT, Choice, Route, lent_offers
from tidnorm.surgery.routing.layouts import fits, layouts, per_token, read, spread
from tidnorm.surgery.routing.passes import Use, check_repeated
from tidnorm.surgery.routing.unseen import FEWEST_LATER_FILLERS, counted_padding, is_bypassed, is_due

if TYPE_CHECKING:
    from tidnorm.surgery.routing.router import Router

FROZEN = Route("no mask: frozen")


class Site:
    def __init__(self, router: "Router", name: str, norm: nn.Module) -> None:
        self.router, self.name, self.norm = router, name, norm
        self.expects: Scope | None = None  # The innermost module around the norm that takes a text's mask.
        self.routes: dict[str, Route] = {}  # By the form of the calls around the norm.
        self.last: Route | None = None
        self.repeats = 1  # The uses per pass found to be in order.
        self.doubtful_passes = 0

    def __call__(self, x: Tensor) -> Tensor | None:
        """The mask for `x`, channels last: True on real tokens, or None if all are."""
        router, rows, traced = self.router, x.shape[:-1], is_dynamo_compiling()
        if traced:
            router.prepare_trace()
        elif recomputing() and (use := router.passes.recall(self.name)) is not None:
            return use.mask
        if 0 in rows:  # A rank with no sequences, which could teach nothing about the mask.
            return None
        chain = [] if router.top is None else router.top.chain()
        if (
            router.mask_function is not None
            and chain
            and chain[-1].scope.is_root
            and chain[-1].supplied is None
        ):
            router.supply(chain[-1])
        form = _form(chain)
        route = self.routes.get(form)
        if traced or not chain:
            if route is None or not _still_fits(route, chain, rows):
                route = self._choose(form, chain, x)
            return _follow(route, chain, rows, x.device)

        # The norms of a call mostly share one route, so the first makes the mask for all.
        made = None if route is None or route.family else chain[route.depth].memo.get((route, rows, x.device))
        if route is None or made is None:
            if route is None or not _still_fits(route, chain, rows):
                route = self._choose(form, chain, x)
            made = chain[route.depth].memo[route, rows, x.device] = [_follow(route, chain, rows, x.device)]
        self._note(route, chain, x, made[0])
        return made[0]

    @torch.compiler.disable(reason="tidnorm has to see these arguments in one eager training step first")
    def _choose(self, form: str, chain: list[Call], x: Tensor) -> Route:
        try:
            route = Choice(self.name, self.norm, x, chain[0]).route() if chain else UNPADDED
            self._check_reached(route, chain, x)
        except MaskError:
            if not getattr(self.norm, "frozen", False):
                raise
            route = FROZEN
        self.routes[form] = self.last = route
        return route

    def _check_reached(self, route: Route, chain: list[Call], x: Tensor) -> None:
        """Having found no mask means little if the module that takes one was not called."""
        if recomputing():
            raise MaskError(
                f"{self.name} is being recomputed for a forward pass whose mask is gone. Keep that pass's "
                "output until its backward, and do not nest reentrant checkpoints. With torch.compile, "
                "compile around each checkpoint, with no graph break inside it."
            )
        if self.router.mask_function is not None and not (chain and chain[-1].scope.is_root):
            raise MaskError(
                f"{self.name} ran outside a call of the converted model, so the mask function was not asked. "
                "Call model(...), not its forward or one of its parts."
            )
        expected = self.expects
        if route == UNPADDED and expected is not None and all(call.scope is not expected for call in chain):
            raise MaskError(
                f"{self.name} ran outside a call of {expected.label}, which takes its mask. "
                f"Call that module, not its forward or one of its parts. {WAY_OUT}"
            )
        model = self.router.model()
        if route == UNPADDED and x.dim() > 2 and model is not None and is_bypassed(model, chain):
            raise MaskError(
                f"{self.name} ran outside a call of {type(model).__name__}, so its padding cannot be seen. "
                "Call model(...), not its forward or another method, or convert only the part that you call."
            )

    def _note(self, route: Route, chain: list[Call], x: Tensor, mask: Tensor | None) -> None:
        self.last = route
        if chain[0].thread != get_ident() and chain[0].thread is not None:
            raise MaskError(
                f"{self.name} is running in two threads at once. Give each its own copy of the model."
            )
        if route.path is None and route == UNPADDED:
            chain[0].unmasked.append((self, x.shape[:-1]))
        if not learning() or not isinstance(self.norm, Norm):
            return
        if route.doubtful:
            self._check_still_unpadded(route, chain, x, mask)
        uses = chain[-1].uses.setdefault(self.name, [])
        same_call = bool(uses) and uses[-1].spans[0] is chain[0].span
        uses.append(Use(mask, chain[0].spans))
        if len(uses) > self.repeats:
            try:
                check_repeated(self.name, self.norm, x, len(uses), same_call)
            except TidnormError:
                if not getattr(self.norm, "frozen", False):
                    raise
            self.repeats = len(uses)

    def _check_still_unpadded(self, route: Route, chain: list[Call], x: Tensor, mask: Tensor | None) -> None:
        self.doubtful_passes += 1
        if not is_due(self.doubtful_passes) or not (mask is None or mask.all()):
            return
        padding = counted_padding(
            chain, self.norm, x.shape[:-1], no_masks=route == UNPADDED, fewest=FEWEST_LATER_FILLERS
        )
        if padding and not getattr(self.norm, "frozen", False):
            raise MaskError(f"{self.name} got input {tuple(x.shape)} but {padding}. {WAY_OUT}")

    def check_no_late_mask(self, call: Call, rows: torch.Size) -> None:
        """After a call in which this norm found no mask: did one for its tokens turn up later?"""
        for offer in lent_offers(call):
            if layouts(offer.shape, rows) and not getattr(self.norm, "frozen", False):
                raise MaskError(
                    f"{self.name} runs before the model shows its mask, as "
                    f"{offer.about}, so it counted the padding. {WAY_OUT}"
                )


def _form(chain: list[Call]) -> str:
    if not chain:
        return ""
    finished = [f"{family}{inner.own_form}" for call in chain for family, inner in call.finished.items()]
    return chain[0].form + chain[-1].extra_form + "".join(finished)


def _source(route: Route, chain: list[Call]) -> Tensor:
    call = chain[route.depth]
    assert route.path is not None
    if route.rule is not None:
        return route.rule.mask(call.tensors)
    if route.supplied:
        return call.supplied[route.path[0]]  # type: ignore[index, return-value]
    return (call if route.family is None else call.finished[route.family]).tensors[route.path]


def _still_fits(route: Route, chain: list[Call], rows: torch.Size) -> bool:
    if route.path is None:
        return True
    mask = _source(route, chain)
    if route.layout is None:
        return mask.shape == rows
    return fits(route.layout, (mask if mask.dim() == 2 else per_token(mask)).shape, rows)


def _follow(route: Route, chain: list[Call], rows: torch.Size, device: torch.device) -> Tensor | None:
    if route.path is None:
        return None
    mask = _source(route, chain).to(device)
    if route.layout is None:
        return mask != 0
    return spread(read(mask, route.reading), route.layout, rows).contiguous()
