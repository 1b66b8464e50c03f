"""What of a model's output is compared, and how."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tidnorm._core.errors import InputError, MaskError
from tidnorm._core.outputs import centred, field, main_output, returned_loss
from tidnorm._core.tensors import widened
from tidnorm.diagnose.cases import LAYER_MASK, Case
from tidnorm.masks import names

OutputFn = Callable[[Any], Tensor]
LossFn = Callable[[Any, Any], Any]

_CACHED_ELEMENTS = 2**16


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
        order = sorted(
            case.masks, key=lambda name: (name != "*", not names.is_target(name), name != LAYER_MASK)
        )
        # The second axis of 2-D logits holds classes, however many tokens there are.
        for name in order if values.ndim > 2 or not is_logits else ():
            for axes in self._axes:
                mask = case.masks[name]
                if mask.shape != (values.shape[axes[0]], values.shape[axes[1]]):
                    self._misfits.add((name, axes))
                elif (name, axes) not in self._misfits:
                    return Output(values.movedim(axes, (0, 1)).reshape(*mask.shape, -1), mask, is_logits)
        if "*" in case.masks and values.ndim > 2 and LAYER_MASK not in case.masks:
            raise MaskError(
                f"The supplied mask is {tuple(case.masks['*'].shape)}, which does not fit the output, "
                f"{tuple(values.shape)}, or any norm. Return the mask of the model's tokens."
            )
        return Output(values, None, is_logits)

    def _pick(self, output: Any) -> tuple[Tensor, bool]:
        if self._output_fn is not None:
            if not isinstance(values := self._output_fn(output), Tensor):
                raise InputError(f"output_fn must return a tensor, not {type(values).__name__}.")
            return values, False
        return main_output(output, "Pass output_fn= to say what to compare."), field(
            output, "logits"
        ) is not None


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
    loss = returned_loss(output)
    return None if loss is None else float(loss.mean())
