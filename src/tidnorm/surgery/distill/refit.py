"""The student's starting point, in closed form.

Norm by norm, the layer that writes to the norm's input is refitted by least squares, so that a fixed scale
gives what the teacher's norm gave. This removes massive activations, which a constant divisor would let
through, and each fit makes up for the errors of those before it.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tidnorm.batches import Batch
from tidnorm.surgery.distill import gates
from tidnorm.surgery.distill.affine import StandIn
from tidnorm.surgery.distill.linear import matrix
from tidnorm.surgery.distill.pair import Pair, real_rows
from tidnorm.surgery.distill.recipe import Recipe
from tidnorm.surgery.distill.regression import Fit, regress
from tidnorm.surgery.distill.writers import Writers, find_writers, recent_layers

_MOST_BATCHES = 256
_GATE_RIDGE = 0.02
_PRIOR_TOKENS = 20  # An embedding's row moves halfway once it has been seen this often.


class _Rows(NamedTuple):
    """Real tokens at one norm: its input, the teacher's standardised value, and the inputs of some layers."""

    x: Tensor
    target: Tensor
    inputs: list[Tensor]


@torch.no_grad()
def refit(pair: Pair, batches: Iterable[Batch], recipe: Recipe, advance: Callable[[], None]) -> int:
    """Returns the number of tokens used."""
    calibration = _Calibration(pair, batches, recipe.calibration_tokens)
    example = calibration.batches[0]
    for name, recent in recent_layers(pair, example).items():
        stand_in, writers = pair.stand_ins[name], find_writers(pair, name, recent, example)
        layers = [layer for layer in (writers.linear, writers.widening, *writers.tables) if layer is not None]
        rows = calibration.rows(name, layers)
        _weigh_channels(stand_in, rows.target)
        if not (writers.linear is not None and _refit_linear(calibration, name, writers, rows, recipe)):
            _fit_scale(stand_in, rows, writers.tables)
        advance()
    return calibration.tokens


class _Calibration:
    def __init__(self, pair: Pair, batches: Iterable[Batch], tokens: int) -> None:
        self.pair, self.tokens = pair, 0
        self.batches: list[Batch] = []
        self._targets: list[dict[str, Tensor]] = []
        dtype = torch.float16 if pair.bf16 else torch.float32  # Standardised values fit either.
        for batch in batches:
            trace = pair.teach(batch)
            first_calls = {call.name: call.x for call in reversed(trace.norms)}
            self.batches.append(batch)
            self._targets.append(
                {n: pair.stand_ins[n].standardised(x).to(dtype) for n, x in first_calls.items()}
            )
            self.tokens += trace.tokens
            if self.tokens >= tokens or len(self.batches) == _MOST_BATCHES:
                break

    def rows(self, name: str, layers: Sequence[nn.Module]) -> _Rows:
        latest: dict[nn.Module, Tensor] = {}
        parts = []
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda m, args: latest.update({m: args[0]}))
                )
            for batch, targets in zip(self.batches, self._targets, strict=True):
                if name in targets:
                    _, x, _, mask = self.pair.study(batch, until=name).norms[-1]
                    inputs = [_beside(x, layer, latest[layer]) for layer in layers]
                    parts.append([real_rows(tensor, mask) for tensor in (x, targets[name], *inputs)])
        x, target, *inputs = (torch.cat(column) for column in zip(*parts, strict=True))
        return _Rows(x.float(), target.float(), [t.float() if t.is_floating_point() else t for t in inputs])


def _beside(x: Tensor, layer: nn.Module, inputs: Tensor) -> Tensor:
    """A layer's input, with a row for each token of `x`."""
    if isinstance(layer, nn.Embedding):
        return inputs[..., None].expand(*x.shape[:-1], 1)
    return inputs.reshape(*x.shape[:-1], -1)


def _weigh_channels(stand_in: StandIn, target: Tensor) -> None:
    """Errors count relative to the output's variance. No outlier channel dominates, and a dead one is free."""
    variance = target.var(0, correction=0) * stand_in.teacher_gain.square()
    weights = 1 / (variance + variance.median() + 1e-12)
    stand_in.error_weights.copy_(weights / (weights @ variance).clamp(min=1e-6))


def _refit_linear(
    calibration: _Calibration, name: str, writers: Writers, rows: _Rows, recipe: Recipe
) -> bool:
    stand_in = calibration.pair.stand_ins[name]
    writer: Any = writers.linear
    weights = stand_in.error_weights * stand_in.teacher_gain.square()
    fit = regress(rows.inputs[0], rows.x, rows.target, weights, recipe.ridge)
    if fit is None:
        return False
    assert writers.gain is not None
    if writers.widening is not None:
        with calibration.pair.autocast():
            skip = rows.x - writers.gain * writer(rows.inputs[0])
        gains = gates.token_gains(skip, rows.target, weights)
        if gains.quantile(0.9) - gains.quantile(0.1) > 2.5 * recipe.gate_spread:
            fit = _try_gates(calibration, name, writers, rows, gains, fit, weights, recipe)
    # Damped, because a learned gain after the layer may be near zero in some channels.
    gain = writers.gain
    inverse = gain / gain.square().clamp(min=1e-2 * float(gain.square().median()) + 1e-20)
    matrix(writer).add_(inverse[:, None] * fit.update)
    stand_in.log_scale.fill_(fit.scale.log())
    if writer.bias is None:
        stand_in.shift.copy_(fit.scale * fit.offset)
    else:
        writer.bias.add_(inverse * fit.offset)
    return True


def _try_gates(
    calibration: _Calibration,
    name: str,
    writers: Writers,
    rows: _Rows,
    gains: Tensor,
    plain: Fit,
    weights: Tensor,
    recipe: Recipe,
) -> Fit:
    """Keep the gates if they fit better than the neurons that they replace, else put those back."""
    writer, widening = writers.linear, writers.widening
    assert writer is not None and widening is not None
    before = {layer: copy.deepcopy(layer.state_dict()) for layer in (writer, widening)}
    neurons = gates.spare_neurons(writer, plain, weights)
    gates.make_gates(widening, writer, neurons, rows.inputs[1], gains)
    x, target, (features,) = calibration.rows(name, [writer])
    ridge = torch.full_like(features[0], recipe.ridge).index_fill_(0, neurons, _GATE_RIDGE)
    gated = regress(features, x, target, weights, ridge)
    if gated is not None and gated.error < 0.95 * plain.error:
        return gated
    for layer, state in before.items():
        layer.load_state_dict(state)
    return plain


def _fit_scale(stand_in: StandIn, rows: _Rows, tables: list[nn.Embedding]) -> None:
    """Divide by the typical token's deviation. Embeddings can carry each token's own."""
    x, target = rows.x, rows.target
    deviation = (x.norm(dim=1) / target.norm(dim=1).clamp(min=1e-6)).median().clamp(min=1e-6)
    indexed = [(table, ids[:, 0]) for table, ids in zip(tables, rows.inputs, strict=False)]
    indexed.sort(key=lambda entry: -entry[0].num_embeddings)
    for rank, (table, ids) in enumerate(indexed):
        rest = x - table.weight[ids]
        if rank == 0 and table.weight[ids].var(0).sum() > rest.var(0).sum():
            _equalise(table.weight, rest, deviation, stand_in.norm.centred)
        else:
            _move_rows(table.weight, ids, target * deviation - x)
        x = rest + table.weight[ids]
    stand_in.log_scale.fill_(-deviation.log())
    stand_in.shift.copy_((target - x / deviation).mean(0))


def _equalise(table: Tensor, rest: Tensor, deviation: Tensor, centred: bool) -> None:
    """Scale every word, seen or not, as the norm would beside a typical position."""
    typical = rest.median(0).values
    sums = table + typical
    if centred:
        sums -= sums.mean(1, keepdim=True)
    squares = sums.square().mean(1, keepdim=True) + (rest - typical).square().mean(1).median()
    table.copy_(sums * deviation / squares.sqrt().clamp(min=1e-2 * float(deviation)) - typical)


def _move_rows(table: Tensor, ids: Tensor, residuals: Tensor) -> None:
    counts = torch.bincount(ids, minlength=len(table))
    table.index_add_(0, ids, residuals / (counts[ids, None] + _PRIOR_TOKENS))
