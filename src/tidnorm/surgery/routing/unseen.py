"""Signs that a norm which found no mask is counting padding all the same."""

import inspect
import math
from types import UnionType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tidnorm.surgery.routing import tracing
from tidnorm.surgery.routing.calls import Call, Path, Scope
from tidnorm.surgery.routing.layouts import layouts
from tidnorm.surgery.routing.offers import NONZERO, Meaning
from tidnorm.surgery.routing.probes import AS_GIVEN, causal_axis

_EARLY_PASSES, _THEN_EVERY = 32, 100
_NAN_FRAME = -1
# Of many batches of random ids, some end in a short run by chance.
FEWEST_LATER_FILLERS = 6


def counted_padding(
    chain: list[Call], norm: nn.Module, rows: torch.Size, *, no_masks: bool, fewest: int = 3
) -> str | None:
    """Padding in the model's arguments that reaches a norm which counts every row.

    A model that takes masks may mean its tokens to see that padding, unless it is causal.
    """
    call = chain[-1]
    no_masks = no_masks and not any(inner.scope.masks for inner in chain)
    if not (no_masks or (call.scope.library is None and len(rows) > 1)):
        return None
    if "padded" not in call.memo:
        call.memo["padded"] = {path: _filler(call.tensors[path]) for path in call.tokens()}
    for path, found in call.memo["padded"].items():
        if found and found.tokens >= fewest and (no_masks or _sees_causally(call, path, norm, rows)):
            return f"no mask, although {call.scope.describe(path)} is padded with {found.value}"
    return None


def is_due(passes: int) -> bool:
    """Whether to look for padding again. That waits for the device, so it soon becomes rare."""
    due = passes <= _EARLY_PASSES or passes % _THEN_EVERY == 0
    return due and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class _Filler(NamedTuple):
    value: float
    tokens: int


def _filler(tokens: Tensor) -> _Filler | None:
    """The frames of zeros or NaN, or the id found nowhere else, that fill up sequences of unequal length."""
    frames = tokens.dim() == 3 and tokens.is_floating_point()
    ids = tokens.any(-1).long().masked_fill(tokens.isnan().all(-1), _NAN_FRAME) if frames else tokens
    if ids.dim() != 2 or ids.is_floating_point() or min(ids.shape) < 2:
        return None
    for rows in (ids, ids.T):
        for value in rows[rows[:, -1] == rows[:, -2], -1].unique().tolist():
            padded = rows == value
            runs = padded.sum(1)
            trailing = (padded[:, 1:] >= padded[:, :-1]).all() and not padded[:, 0].any()
            if trailing and runs.min() < runs.max() and padded[:, -1].sum() >= 2:
                return _Filler(math.nan if frames and value == _NAN_FRAME else value, int(runs.sum()))
    return None


def _sees_causally(call: Call, path: Path, norm: nn.Module, rows: torch.Size) -> bool:
    ids = call.tensors[path]
    options = layouts(ids.shape, rows) if ids.dim() == 2 else []
    if not options or causal_axis(call, path) is None:
        return False
    everything = torch.ones_like(ids, dtype=torch.bool)
    return bool(tracing.follows(call, Meaning(NONZERO, path, AS_GIVEN), everything, norm, options))


def is_bypassed(model: nn.Module, chain: list[Call]) -> bool:
    """Whether the model was entered past its hooks, with sequences whose padding only it may know."""
    if any(call.scope.is_root or call.scope.masks or _holds(call.module, nn.Embedding) for call in chain):
        return False
    if chain and any(chain[-1].tensors[path].dim() > 3 for path in chain[-1].tokens()):
        return False  # Images.
    return _holds(model, nn.Embedding) or (_is_running(model) and not _holds(model, nn.Conv2d | nn.Conv3d))


def expects_padding(scope: Scope, module: nn.Module) -> bool:
    """Whether a norm in `module` that finds no mask cannot be trusted unless `module` was called."""
    return scope.needs_mask or scope.takes_lengths or (bool(scope.masks) and _holds(module, nn.Embedding))


def _holds(module: nn.Module, kind: type | UnionType) -> bool:
    return any(isinstance(inner, kind) for inner in module.modules())


def _is_running(model: nn.Module) -> bool:
    """Whether its forward method is among the callers."""
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is code and frame.f_locals.get(frame.f_code.co_varnames[0]) is model:
            return True
        frame = frame.f_back
    return False
