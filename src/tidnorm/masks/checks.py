"""Refuses a mask that the values or the gradients contradict. No check ever chooses one.

Each check of values returns None, or the code of the mask that they suggest.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tidnorm._core.errors import MaskError
from tidnorm._core.models import Transient

EARLY_PASSES, _THEN_EVERY = 32, 100
# Of many batches, some end in a short run of one id by chance.
_FEWEST_AT_FIRST, _FEWEST_LATER = 3, 6


def fillers(tokens: Tensor) -> Iterator[tuple[Tensor, int, str]]:
    """Each filler that is found only at one end of the sequences: its places, their time axis, its code."""
    tables: list[tuple[Tensor, str]] = []
    if tokens.dim() == 2 and not tokens.is_floating_point() and tokens.numel():
        edges = Counter(torch.cat([tokens[0], tokens[-1], tokens[:, 0], tokens[:, -1]]).tolist())
        tables = [(tokens == value, f"{{0}} != {value}") for value, _ in edges.most_common(3)]
    elif tokens.dim() == 3 and tokens.is_floating_point() and tokens.numel():
        for axis in (2, 1):  # The channels are last or second.
            low, high = tokens.amin(axis), tokens.amax(axis)
            tables += [
                ((low == 0) & (high == 0), f"{{0}}.any({axis})"),
                (high.isnan(), f"~{{0}}.isnan().any({axis})"),
                (high == low.min(), f"{{0}}.amax({axis}) > {{0}}.min()"),  # A log spectrogram's silence.
            ]
    for table, code in tables:
        for time in (1, 0) if 1 < table.sum() < table.numel() else ():
            steps = table.char().diff(dim=time)
            if steps.numel() and (steps.min() >= 0 or steps.max() <= 0):
                yield table, time, code if time else f"({code}).T"


def unaccounted(passes: int, tokens: Tensor, real: Tensor | None = None) -> str | None:
    """Visible padding that is taken for real tokens."""
    for filler, time, code in fillers(tokens):
        counted = filler & real if real is not None and real.shape == filler.shape else filler
        # What fills a whole line may be an opening token or an unused channel, seen along the other axis.
        runs = [run for run in counted.sum(time).tolist() if run < filler.shape[time]] or [0]
        is_fixed = min(runs) == max(runs) and (max(runs) < 3 or tokens.is_floating_point())
        enough = sum(runs) >= (_FEWEST_AT_FIRST if passes == 1 else _FEWEST_LATER) and max(runs) > 1
        if enough and not is_fixed and (sum(runs) > max(runs) or passes <= EARLY_PASSES):
            return code
    return None


def contradicted(passes: int, tokens: Tensor, real: Tensor, source: Tensor | None = None) -> str | None:
    """A hand-written model may give an argument a convention's name, and mean something else by it."""
    is_lengths = source is not None and source.dim() == 1
    if source is not None and is_lengths and real.sum() != source.sum():
        return "..."
    if passes > EARLY_PASSES or real.all():
        return None
    visible = list(fillers(tokens))
    if any(filler.equal(~real) for filler, _, _ in visible):
        return None
    opposite = ~real.flip(1) if is_lengths else real
    return next((code for filler, _, code in visible if filler.equal(opposite)), None)


def differ(passes: int, first: Tensor, *others: Tensor) -> str | None:
    return None if all(first.equal(other) for other in others) else "..."


_CHECKS: dict[str, Callable[..., str | None]] = {
    check.__name__: check for check in (unaccounted, contradicted, differ)
}
# A compiled graph can be handed constants only, so it finds its checker by key.
_CHECKERS: WeakValueDictionary[str, "Checker"] = WeakValueDictionary()


class Checker(Transient):
    """Runs one model's checks, and counts how often each has run."""

    def __init__(self) -> None:
        self.key, self.passes = str(id(self)), Counter[str]()
        _CHECKERS[self.key] = self

    def run(self, check: str, tensors: list[Tensor], argument: str) -> str | None:
        device, tensors = tensors[0].device, [tensor.detach() for tensor in tensors]
        passes = self.passes[check + argument] = self.passes[check + argument] + 1
        # Looking makes the host wait for an accelerator, so there it soon becomes rare.
        due = device.type == "cpu" or check == "differ" or passes <= EARLY_PASSES or passes % _THEN_EVERY == 0
        blind = device.type == "meta" or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        if blind or not due:
            return None
        code = _CHECKS[check](passes, *[tensor.to(device) for tensor in tensors])
        return code and code.format(argument)

    def require(self, check: str, tensors: list[Tensor], message: str, argument: str) -> Tensor:
        """Have a compiled graph raise the message on a fault. It must use the True that comes back."""
        return torch.ops.tidnorm.check_padding(
            check, [tensor.detach() for tensor in tensors], self.key, message, argument
        )


def _run(check: str, tensors: list[Tensor], key: str, message: str, argument: str) -> Tensor:
    if (code := _CHECKERS[key].run(check, tensors, argument)) is not None:
        raise MaskError(message.replace("<code>", code))
    return torch.ones((), dtype=torch.bool, device=tensors[0].device)


# As an operator, a check sees the real values in every run of a compiled graph.
_library = torch.library.Library("tidnorm", "FRAGMENT")
_library.define("check_padding(str check, Tensor[] tensors, str key, str message, str argument) -> Tensor")
_library.impl("check_padding", _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tidnorm::check_padding", lambda _, tensors, *__: tensors[0].new_empty((), dtype=torch.bool), lib=_library
)


def check_gradient(real: Tensor, rivals: list[Tensor], message: str, gradient: Tensor) -> None:
    """Padding should get no gradient. It is a fault if it does, and under another reading would not."""
    used = gradient.ne(0).any(-1)
    if (used & ~real).any() and any(not (used & ~rival).any() for rival in (~real, *rivals)):
        raise MaskError(message)
