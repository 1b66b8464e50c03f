"""Chooses the mask that belongs to a norm's tokens, or says why none can be trusted."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tidnorm.errors import MaskError
from tidnorm.surgery.routing import names, tracing
from tidnorm.surgery.routing.calls import Call, Path
from tidnorm.surgery.routing.implied import Implied, implied_offers
from tidnorm.surgery.routing.layouts import Layout, Reading, Rule, is_pairwise, layouts, pooled, read
from tidnorm.surgery.routing.offers import (
    NONZERO,
    Meaning,
    Offer,
    decoder_offers,
    is_sequence_first,
    offers_of,
    token_layouts,
    unreadable,
)
from tidnorm.surgery.routing.unseen import counted_padding

WAY_OUT = (
    "Say which tokens are real with tidnorm.convert(model, mask=function) or tidnorm.set_mask, "
    "or leave the layer out with include=."
)


class Route(NamedTuple):
    """Where a norm's mask is, among the calls around it. Without a path, all its rows count."""

    about: str
    path: Path | None = None
    depth: int = 0  # Calls outward from the innermost.
    family: str | None = None  # A finished call within that one.
    reading: Reading = NONZERO
    layout: Layout | None = None  # None: it has the rows' very shape.
    supplied: bool = False
    rule: Rule | None = None  # Makes the mask, where no argument holds one.
    doubtful: bool = False  # Whether padding may yet turn up that this route would count.


UNPADDED = Route("every token: no mask in reach", doubtful=True)
OTHER_TOKENS = Route("every token: the masks given are for other tokens", doubtful=True)
ALL_SUPPLIED = Route("every token, as supplied")


class Choice:
    """One norm's search for its mask, from the innermost call outward."""

    def __init__(self, name: str, norm: nn.Module, x: Tensor, top: Call) -> None:
        self.name, self.norm, self.x, self.rows, self.chain = name, norm, x, x.shape[:-1], top.chain()
        self.objections: list[str] = []
        self.passed_over = False
        self.chosen: Offer | None = None

    def route(self) -> Route:
        route = self._search()
        # A mask that hides no token may be only a causal one, repeated for each sequence.
        if self.chosen and self.chosen.call.scope.library is None and self.chosen.hides_no_token:
            return self._implied() or route._replace(doubtful=True)
        return route

    def _search(self) -> Route:
        for pattern, mask in (self.chain[-1].supplied or {}).items():
            if fnmatchcase(self.name, pattern):
                return self._supplied(pattern, mask)
        # A mask over pairs of tokens was made from one over tokens, which is safer to read.
        for pairwise in (False, True):
            for depth, call in enumerate(self.chain):
                offers = [offer for offer in self._own_offers(call) if is_pairwise(offer.mask) == pairwise]
                if route := self._among(offers, depth):
                    return route
        for depth, call in enumerate(self.chain):
            if route := self._borrowed(call, depth):
                return route
        if route := self._implied():
            return route
        for call in self.chain:
            understood = [offer.rule.source for offer in implied_offers(call)]
            unread = (path for path in unreadable(call) if path not in understood)
            self.objections += [
                f"cannot read its padding from {call.scope.describe(path)}" for path in unread
            ]
        if self.objections:
            raise self._error(self.objections[0])
        return OTHER_TOKENS if self.passed_over else UNPADDED

    def _implied(self) -> Route | None:
        """The mask that the model works out for itself. Without one, no padding may be in sight."""
        for depth, call in enumerate(self.chain):
            if route := self._among(implied_offers(call), depth):
                return route
        padding = counted_padding(self.chain, self.norm, self.rows, no_masks=not self.passed_over)
        if padding and not any(next(unreadable(call), None) for call in self.chain):
            raise self._error(padding)
        return None

    def _error(self, cause: str) -> MaskError:
        return MaskError(f"{self.name} got input {tuple(self.x.shape)} but {cause}. {WAY_OUT}")

    def _own_offers(self, call: Call) -> list[Offer]:
        offers = [offer for offer in offers_of(call) if not offer.is_pattern]
        scope = call.scope
        if scope.library is None or not any(names.side(mask) == names.TARGET for mask in scope.masks):
            return offers
        half = [part for part in self.name.removeprefix(scope.name).split(".") if part.endswith("coder")]
        if not half:
            return offers
        in_decoder = half[0].endswith("decoder")
        own = [offer for offer in offers if (names.side(offer.name) == names.TARGET) == in_decoder]
        self.passed_over |= len(own) < len(offers)
        return own or (decoder_offers(call) if in_decoder and scope.library == "transformers" else [])

    def _among(self, offers: Sequence[Offer], depth: int) -> Route | None:
        found = [(offer, layout) for offer in offers if (layout := self._layout(offer)) is not None]
        if not found:
            return None
        offer, layout = found[0]
        if len({id(other.mask) for other, _ in found}) > 1 and len(self.rows) > 1:
            # Of two masks for the same tokens, one named for padding beats one that also hides others.
            if len({other.meaning and other.meaning.tokens for other, _ in found}) == 1:
                found = [pair for pair in found if names.mentions_padding(pair[0].name)]
            if len(found) != 1:
                raise self._error(f"several masks of {offer.call.scope.label} fit it")
            offer, layout = found[0]
        assert offer.meaning is not None
        self.chosen = offer
        rule = offer.rule if isinstance(offer, Implied) else None
        return Route(offer.about, offer.path, depth, None, offer.meaning.reading, layout, rule=rule)

    def _layout(self, offer: Offer, around: Call | None = None) -> Layout | None:
        """How the mask lies over this norm's rows. None if it is for other tokens, or after an objection."""
        about = offer.about
        options = layouts(offer.shape, self.rows)
        if not options and (whole := pooled(offer.shape, self.rows)):
            return whole[0] if self._pools(offer, whole) else None
        documented = offer.stated is not None and around is None
        if not options and (_is_for_memory(offer) if documented else around and offer.hides_no_token):
            self.passed_over = True
            return None
        meaning = offer.meaning
        if meaning is None:
            self.objections.append(f"cannot tell which values of {about} mark padding")
            return None
        if offer.stated and offer.stated.real == "labelled":
            meaning = Meaning(meaning.reading, None, None)  # The decoder's input is the labels, shifted.
        if documented and len(options) == 1 and not _has_rival(offer):
            return options[0]
        real = read(offer.mask, meaning.reading)
        if not options and self.rows == (int(real.sum()),):
            self.passed_over = True  # The model has gathered the real tokens itself.
            return None
        if around is not None:
            meaning = _meaning_around(around, real, meaning.reading)
            if meaning is None:
                self.objections.append(f"cannot tell whether {about} is the mask of these tokens")
                return None
        call = around or offer.call
        follows = tracing.follows(call, meaning, real, self.norm, options)
        if follows is False or (follows is None and _is_for_memory(offer)):
            self.passed_over = True
            return None
        if not options:
            self.objections.append(f"{about} is {tuple(offer.mask.shape)}")
            return None
        layout = tracing.locate(call, meaning, real, self.norm, options)
        if layout is None and documented:
            layout = options[offer.call.scope.library == "torch" and is_sequence_first(offer.call)]
        if layout is None:
            raise self._error(f"cannot tell which of its axes are those of {about}, {tuple(offer.shape)}")
        return layout

    def _pools(self, offer: Offer, options: list[Layout]) -> bool:
        """One row per sequence needs a mask only to leave out empty sequences, so doubt is no error."""
        self.passed_over = True
        alone = len(offers_of(offer.call)) == 1
        return alone and offer.meaning is not None and (len(options) == 1 or offer.stated is not None)

    def _borrowed(self, call: Call, depth: int) -> Route | None:
        """A mask that the model made itself, and showed to a module that has returned."""
        offers = list(lent_offers(call))
        if not offers and not any(outer.scope.masks for outer in self.chain):
            embeddings = [inner for inner in call.finished.values() if inner.scope.padding_index is not None]
            offers = [offer for inner in embeddings for offer in offers_of(inner)]
        found = [(offer, layout) for offer in offers if (layout := self._layout(offer, call)) is not None]
        if not found:
            return None
        offer, layout = found[-1]
        if len({other.mask.untyped_storage().data_ptr() for other, _ in found}) > 1 and len(self.rows) > 1:
            raise self._error(f"the masks of several modules in {call.scope.label} fit it")
        assert offer.meaning is not None
        self.chosen, scope = offer, offer.call.scope
        about = f"padding_idx of {scope.label}" if scope.padding_index is not None else offer.about
        return Route(about, offer.path, depth, scope.family, offer.meaning.reading, layout)

    def _supplied(self, pattern: str, mask: Tensor | None) -> Route:
        if mask is None:
            return ALL_SUPPLIED
        route = Route("the supplied mask", (pattern,), len(self.chain) - 1, supplied=True)
        if mask.dim() != 2 and mask.shape == self.rows:
            return route
        options = (
            (layouts(mask.shape, self.rows) or pooled(mask.shape, self.rows)[:1]) if mask.dim() == 2 else []
        )
        if not options:
            raise MaskError(
                f"{self.name} got input {tuple(self.x.shape)} but the supplied mask is {tuple(mask.shape)}. "
                "Return a dict from name patterns to masks, with this layer's own mask or None, "
                "or leave the layer out with include=."
            )
        root = self.chain[-1]
        meaning = _meaning_around(root, mask != 0, NONZERO) or Meaning(NONZERO, None, None)
        layout = tracing.locate(root, meaning, mask != 0, self.norm, options)
        if layout is None and is_sequence_first(root):
            raise self._error("cannot tell which of its axes are those of the supplied mask")
        return route._replace(layout=layout or options[0])


def lent_offers(call: Call) -> Iterator[Offer]:
    """The masks that finished calls within `call` took for their own tokens."""
    for inner in call.finished.values():
        streams = [inner.tensors[path] for path in inner.tokens()]
        attends_elsewhere = not inner.scope.holds_norms and len({id(x) for x in streams[:2]}) > 1
        if inner.scope.padding_index is None and not attends_elsewhere:
            yield from (
                offer for offer in offers_of(inner) if not (offer.is_pattern or _is_for_memory(offer))
            )


def _is_for_memory(offer: Offer) -> bool:
    """Whether it masks what the module attends to, rather than the module's own tokens."""
    streams = [offer.call.scope.name_of(path) for path in offer.call.tokens()]
    if names.side(offer.name) != names.SOURCE or len(streams) < 2:
        return False
    return names.side(streams[0]) != names.SOURCE and any(
        names.side(name) == names.SOURCE for name in streams
    )


def _has_rival(offer: Offer) -> bool:
    """Whether another argument may bring as many tokens as the mask has, by chance."""
    call, own = offer.call, offer.meaning and offer.meaning.tokens
    for path in call.tokens():
        tokens, side = call.tensors[path], names.side(call.scope.name_of(path))
        if path == own or offer.stated == Reading("labelled"):
            continue
        if token_layouts(offer.shape, tokens) or (side == names.NEUTRAL and tokens.dim() > 2):
            return True
    return False


def _meaning_around(call: Call, real: Tensor, reading: Reading) -> Meaning | None:
    """Ties a mask from elsewhere to the one argument of `call` that it fits. None if there are several."""
    fitting = {path: token_layouts(real.shape, call.tensors[path]) for path in call.tokens()}
    fitting = {path: found for path, found in fitting.items() if found}
    if len(fitting) != 1:
        return None if fitting else Meaning(reading, None, None)
    ((path, options),) = fitting.items()
    ids = call.tensors[path]
    if len(options) > 1 and is_sequence_first(call):
        # The layout in which the padding holds one id, if that is only one.
        turned = {Layout(0, 1): ids, Layout(1, 0): ids.transpose(0, 1)}
        options = [layout for layout in options if len(torch.unique(turned[layout][~real])) == 1]
        return Meaning(reading, path, options[0] if len(options) == 1 else None)
    return Meaning(reading, path, options[0])
