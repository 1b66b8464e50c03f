"""The diagnosis in words: the conclusion, what to do, and what limits the measurement."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tidnorm._core.internals import StockBatchNorm
from tidnorm.diagnose import thresholds
from tidnorm.diagnose.diagnosis import Finding
from tidnorm.diagnose.measure import Measurement
from tidnorm.diagnose.norms import NormLayer, tracks_statistics
from tidnorm.layers import BalancedBatchNorm

# Each is followed by how to freeze this model's norms where it says {freeze}.
_REMEDIES = {
    "padding": (
        "Keep padding out of the statistics. tidnorm.convert(model, total_steps=...) upgrades stock "
        "BatchNorm1d and passes it the mask; a tidnorm layer placed by hand takes it as layer(x, mask). "
        "Then fine-tune, because the weights have learned with the padding counted."
    ),
    "length": (
        "Stop the batch statistics from carrying the length: shuffle sequences across batches instead of "
        "sorting them. Failing that, {freeze}; this closes the gap, but if length says something of the "
        "label, the model will still have learned less. Re-estimating the statistics will not help."
    ),
    "position": ("Serve the lengths that you train on. To make training independent of the mix, {freeze}."),
    "order": "Shuffle the examples before batching, so that each batch is a fair sample, or {freeze}.",
    "small_batch": (
        "Use larger batches, or pool the statistics over ranks (sync=True, or SyncBatchNorm). Gradient "
        "accumulation does not enlarge them. If the batch cannot grow, {freeze}."
    ),
    "stale": (
        "Re-estimate the running statistics: tidnorm.recalibrate(model, training_batches). Do so after "
        "anything that changes the weights without them, such as weight averaging, pruning or loading."
    ),
    "shift": (
        "Check that these batches are prepared as the training data was. If they are, and this is the data "
        "you will serve, adapt the statistics to it with tidnorm.recalibrate(model, batches), or fine-tune."
    ),
    "shared": "Give each call its own norm: one set of running statistics cannot serve inputs that differ.",
    "leak": (
        "Take scores from eval mode only, since the training loss can gain from future tokens. To remove "
        "the leak, {freeze}. Larger batches weaken it."
    ),
}
_FREEZE_OURS = "call tidnorm.freeze(model) and train on for about a fifth of the run"
_FREEZE_STOCK = "put the batch norms in eval mode and train on for about a fifth of the run"


def summary(norms: Sequence[NormLayer], measured: Measurement, findings: Sequence[Finding]) -> str:
    gap = measured.gap.value
    if not norms:
        return "No norm in this model switches to running statistics, so it has no train/eval gap."
    if not any(norm.live for norm in norms):
        return "Every batch norm is frozen: the model trains as the function that is deployed, with no gap."
    if not math.isfinite(gap):
        return "The model's output is not finite, so the gap cannot be measured."
    text = f"The output in eval mode is {gap:.1%} away from the output on batch statistics"
    text += ", and its loss is clearly worse." if measured.costly else "."
    if titles := [finding.title[0].lower() + finding.title[1:] for finding in findings if finding.found]:
        text += f" Found: {'; '.join(titles)}."
    elif findings:
        text += " The experiments found no fault."
    if _unfinished(norms):
        text += " Training stopped before the freeze, so the gap is still open."
    return text


def steps(
    model: nn.Module,
    norms: Sequence[NormLayer],
    measured: Measurement,
    findings: Sequence[Finding],
    tested: bool,
) -> list[str]:
    gap = measured.gap.value
    if not math.isfinite(gap):
        return [_non_finite(norms)]
    freeze = _FREEZE_STOCK if any(norm.stock for norm in norms) else _FREEZE_OURS
    causes = [finding.name for finding in findings if finding.found]
    todo = _bypassed(model) + [_REMEDIES[cause].format(freeze=freeze) for cause in causes]
    if "stale" in causes and "shift" in causes:
        todo.append("To tell stale statistics from unfamiliar data, diagnose again with train_batches=.")
    if unfinished := _unfinished(norms):
        layer = unfinished[0]
        remaining = math.ceil(layer.total_steps - layer.passes / layer.passes_per_step)
        todo.insert(
            0,
            f"Finish training. Balanced BN freezes after {layer.freeze_after:,} passes and has made "
            f"{layer.passes:,}. Train the remaining {remaining:,} steps, or {_FREEZE_OURS}.",
        )
    if todo:
        return todo
    if gap < thresholds.GAP and not measured.costly:
        return ["Nothing."]
    if not tested:
        return ["Diagnose again with the experiments on, to find the cause."]
    if measured.costly:
        return [f"No single cause stands out. To close the gap whatever its cause, {freeze}."]
    check = "It does not raise the loss." if measured.losses else "Pass loss_fn= to see if it costs anything."
    return [f"Nothing: no cause stands out from the noise that every batch norm has. {check}"]


def notes_on(model: nn.Module, norms: Sequence[NormLayer]) -> list[str]:
    """What the model's present state says about how to read the figures."""
    notes = []
    if model.training and (resting := [s.name for s in norms if s.live and not s.module.training]):
        notes.append(
            f"{_listed(resting)}: in eval mode inside a model in training mode. Measured as if trained on "
            "batch statistics; a layer that you keep in eval mode while training adds no gap."
        )
    if untracked := [
        name
        for name, module in model.named_modules()
        if isinstance(module, StockBatchNorm) and not tracks_statistics(module)
    ]:
        notes.append(
            f"{_listed(untracked)}: no running statistics, so no gap, but an example's output depends on the "
            "rest of its batch in eval mode too."
        )
    return notes


def notes_on_batches(norms: Sequence[NormLayer], measured: Measurement) -> list[str]:
    notes = []
    if measured.skipped:
        notes.append(f"Batches left out for having too few tokens for batch statistics: {measured.skipped}.")
    if unused := [norm.name for norm in norms if norm not in measured.calls]:
        notes.append(f"{_listed(unused)}: not called on these batches in eval mode, so not measured.")
    return notes


def _bypassed(model: nn.Module) -> list[str]:
    """A step to take if torch's fused encoder path skips the norms. The measurement turns it off."""
    names = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.TransformerEncoderLayer)
        and layer.self_attn.batch_first
        and layer.activation_relu_or_gelu
        and (tracks_statistics(layer.norm1) or tracks_statistics(layer.norm2))
    ]
    step = (
        f"{_listed(names)}: in eval mode under no_grad, nn.TransformerEncoderLayer's fused path computes "
        "LayerNorm and never calls these batch norms. The figures here leave that error out. Swap the norms "
        "with tidnorm.convert instead, or call torch.backends.mha.set_fastpath_enabled(False)."
    )
    return [step] if names and torch.backends.mha.get_fastpath_enabled() else []


def _unfinished(norms: Sequence[NormLayer]) -> list[Any]:
    layers = [norm.module for norm in norms if norm.live and isinstance(norm.module, BalancedBatchNorm)]
    return [layer for layer in layers if layer.total_steps is not None]


def _non_finite(norms: Sequence[NormLayer]) -> str:
    broken = [norm.name for norm in norms if not all(b.isfinite().all() for b in norm.module.buffers())]
    if broken:
        return (
            f"{_listed(broken)}: the running statistics are not finite. One overflow in training does that "
            "to a stock layer for good. Replace them with tidnorm.recalibrate(model, training_batches)."
        )
    return "Look for NaN or inf in the weights and in the batches, their padding included."


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(name or "The model" for name in names[:3]) + more
