"""Follows a change to one token through a call, to learn whose tokens a norm sees and where they lie."""

import torch
from torch import Tensor, nn

from tidnorm.surgery.routing import names, trials
from tidnorm.surgery.routing.calls import Call, Path
from tidnorm.surgery.routing.layouts import Layout, spread
from tidnorm.surgery.routing.offers import Meaning, token_layouts

_STANDS_OUT = 2.0  # A token's own row moves at least this much more than the rows that attend to it.
_CLEAR_LEAD = 1.25


def follows(
    call: Call, meaning: Meaning, real: Tensor, norm: nn.Module, options: list[Layout]
) -> bool | None:
    """Whether the norm's rows are the masked tokens or made from them alone. None if no trial can tell."""
    if meaning.tokens is None:
        return None
    own = _change(call, meaning.tokens, norm)
    if own is None:
        return None
    others = [path for path in call.tokens() if call.tensors[path] is not call.tensors[meaning.tokens]]
    reaching = [path for path in others if (moved := _change(call, path, norm)) is not None and moved.any()]
    if not own.any():
        return False if reaching else None
    side = names.side(call.scope.name_of(meaning.tokens))
    if any(names.side(call.scope.name_of(path)) > side for path in reaching):
        return False

    def stands_out(path: Path) -> bool:
        poke = _poke(real)
        for layout in token_layouts(real.shape, call.tensors[path]):
            moved = _change(call, path, norm, poke, layout)
            if moved is not None and any(_contrast(moved, poke, option) > _STANDS_OUT for option in options):
                return True
        return False

    return not any(stands_out(path) for path in reaching) or stands_out(meaning.tokens)


def locate(
    call: Call, meaning: Meaning, real: Tensor, norm: nn.Module, options: list[Layout]
) -> Layout | None:
    """The one of `options` that puts a changed token where the norm's input changes most."""
    if len(options) == 1:
        return options[0]
    if meaning.tokens is None or meaning.layout is None:
        return None
    poke = _poke(real)
    moved = _change(call, meaning.tokens, norm, poke, meaning.layout)
    if moved is None:
        return None
    scores = {
        option: float(moved[spread(poke.to(moved.device), option, moved.shape)].mean()) for option in options
    }
    best, second = sorted(options, key=scores.__getitem__, reverse=True)[:2]
    return best if scores[best] > _CLEAR_LEAD * scores[second] else None


def _poke(real: Tensor) -> Tensor:
    """One real token, late in an early sequence and off the diagonal, so that no two layouts agree on it."""
    usable = real & ~torch.eye(*real.shape, dtype=torch.bool, device=real.device)
    poke = torch.zeros_like(real)
    if usable.any():
        row = usable.any(1).nonzero()[0, 0]
        poke[row, usable[row].nonzero()[-1, 0]] = True
    return poke


def _contrast(moved: Tensor, poke: Tensor, layout: Layout) -> float:
    here = spread(poke.to(moved.device), layout, moved.shape)
    elsewhere = moved[~here & (moved > 0)]
    return float(moved[here].mean() / (elsewhere.mean() if len(elsewhere) else 1e-30))


def _change(
    call: Call, path: Path, norm: nn.Module, chosen: Tensor | None = None, layout: Layout | None = None
) -> Tensor | None:
    """How far each row of the norm's input moves when the chosen tokens of one argument change."""
    memo = call.memo
    key = ("trial", path, layout, None if chosen is None else str(chosen.nonzero().tolist()))
    if "unchanged" not in memo:
        memo["unchanged"] = trials.observe(call, {})
    if key not in memo:
        tokens = call.tensors[path]
        runs = memo["unchanged"] is not None and tokens.numel() > 0
        memo[key] = trials.observe(call, {path: trials.disturb(tokens, chosen, layout)}) if runs else None
    before, after = memo["unchanged"], memo[key]
    if after is None or norm not in before.inputs or norm not in after.inputs:
        return None
    return trials.difference(before.inputs[norm], after.inputs[norm]).norm(dim=-1)
