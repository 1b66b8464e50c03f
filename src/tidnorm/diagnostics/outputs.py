"""What of a model's output is compared, and how."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tidnorm.diagnostics.cases import GIVEN_MASK, LAYER_MASK, Case
from tidnorm.diagnostics.padding import is_target
from tidnorm.diagnostics.statistics import widened
from tidnorm.errors import InputError, MaskError

OutputFn = Callable[[Any], Tensor]
LossFn = Callable[[Any, Any], Any]

_CACHED_ELEMENTS = 2**16


def centred(logits: Tensor) -> Tensor:
    """Logits mean the same after any shift, though a lone one does not. An `output_fn` for bare logits."""
    logits = widened(logits)
    return logits - logits.mean(-1, keepdim=True) if logits.shape[-1] > 1 else logits


@dataclass(frozen=True)
class Output:
    """The compared tensor, shaped (batch, time, features) if it has a time axis."""

    values: Tensor
    real: Tensor | None
    is_logits: bool

    def rows(self) -> Tensor:
        """One row of features for each real token."""
        rows = self.values.flatten(0, -2)
        if self.real is None or self.real.all():
            return rows
        return rows.index_select(0, self.real.flatten().nonzero()[:, 0])

    def centred(self, rows: Tensor) -> Tensor:
        return centred(rows) if self.is_logits else widened(rows)

    def squares(self, rows: Tensor, others: Tensor) -> tuple[float, float]:
        """The squared distance between two sets of rows, and the squared size of the first."""
        return float(self.centred(widened(rows) - others).norm()) ** 2, float(self.centred(rows).norm()) ** 2


class Outputs:
    """Picks the compared tensor, and learns over the batches which mask belongs to it."""

    def __init__(self, output_fn: OutputFn | None, sequence_first: bool) -> None:
        self._output_fn = output_fn
        self._axes = [(1, 0), (0, 1), (0, -1)] if sequence_first else [(0, 1), (1, 0), (0, -1)]
        self._misfits: set[tuple[str, tuple[int, int]]] = set()

    def read(self, output: Any, case: Case) -> Output:
        values, is_logits = self._pick(output)
        values = torch.atleast_2d(values)
        # A translation's output follows its target, even in a batch whose source is as long.
        names = sorted(
            case.masks, key=lambda name: (name != GIVEN_MASK, not is_target(name), name != LAYER_MASK)
        )
        # The second axis of 2-D logits holds classes, however many tokens there are.
        for name in names if values.ndim > 2 or not is_logits else ():
            for axes in self._axes:
                mask = case.masks[name]
                if mask.shape != (values.shape[axes[0]], values.shape[axes[1]]):
                    self._misfits.add((name, axes))
                elif (name, axes) not in self._misfits:
                    return Output(values.movedim(axes, (0, 1)).reshape(*mask.shape, -1), mask, is_logits)
            if name == GIVEN_MASK and values.ndim > 2:
                raise MaskError(
                    f"mask_fn gave a mask of shape {tuple(mask.shape)}, which does not fit the output, "
                    f"{tuple(values.shape)}. Return the mask of the output's tokens."
                )
        return Output(values, None, is_logits)

    def _pick(self, output: Any) -> tuple[Tensor, bool]:
        if self._output_fn is not None:
            if not isinstance(values := self._output_fn(output), Tensor):
                raise InputError(f"output_fn must return a tensor, not {type(values).__name__}.")
            return values, False
        if isinstance(logits := _field(output, "logits"), Tensor):
            return logits, True
        if tensors := _floating_tensors(output):
            return next((tensor for tensor in tensors if tensor.ndim), tensors[0]), False
        raise InputError(
            f"The model returned a {type(output).__name__} with no floating-point tensor in it. "
            "Pass output_fn= to say what to compare."
        )


class Distance:
    """Relative L2 distance over real tokens, pooled over batches."""

    def __init__(self) -> None:
        self._apart = self._size = 0.0

    def add(self, reference: Output, other: Output) -> None:
        if reference.values.shape != other.values.shape:
            raise InputError(
                f"The output's shape depends on the norms' statistics: {tuple(reference.values.shape)} and "
                f"{tuple(other.values.shape)}. Pass output_fn= to compare a tensor of fixed shape."
            )
        rows, other_rows = reference.rows(), other.rows()
        # A language model's logits are large, so work on pieces that stay in the CPU's cache.
        step = max(1, _CACHED_ELEMENTS // max(1, rows.shape[1]) if rows.is_cpu else len(rows))
        for piece, other_piece in zip(rows.split(step), other_rows.split(step), strict=True):
            apart, size = reference.squares(piece, other_piece)
            if not math.isfinite(size):
                # Classes ruled out by an infinite logit in both outputs agree.
                agree = piece.isinf() & (piece == other_piece)
                apart, size = reference.squares(
                    piece.masked_fill(agree, 0), other_piece.masked_fill(agree, 0)
                )
            self._apart += apart
            self._size += size

    @property
    def value(self) -> float:
        if self._size == 0:
            return math.inf if self._apart else 0.0
        return math.sqrt(self._apart / self._size)


def loss_of(output: Any, case: Case, loss_fn: LossFn | None) -> float | None:
    """`loss_fn`'s value, else the loss that the model returned, if any."""
    if loss_fn is not None:
        loss = loss_fn(output, case.batch)
        if not isinstance(loss, int | float) and not (isinstance(loss, Tensor) and loss.numel() == 1):
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(f"loss_fn must return one number for a batch, not {got}.")
        return float(loss)
    loss = _field(output, "loss")
    if loss is None and not isinstance(output, Mapping):
        loss = next((tensor for tensor in _floating_tensors(output) if not tensor.ndim), None)
    return float(loss.mean()) if isinstance(loss, Tensor) else None


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _floating_tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, Mapping):
        output = list(output.values())
    elif not isinstance(output, tuple | list):
        output = list(getattr(output, "__dict__", {}).values())
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
