"""Measure a model's train/eval gap, and find its causes."""

import math
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from tidnorm._core.batches import Batch
from tidnorm._core.errors import InputError
from tidnorm._core.internals import StockBatchNorm
from tidnorm._core.models import unwrap
from tidnorm.diagnose import advice
from tidnorm.diagnose.cases import read_cases
from tidnorm.diagnose.causes import Investigation, investigate
from tidnorm.diagnose.causes.ablation import Ablation
from tidnorm.diagnose.conditioning import Spectra
from tidnorm.diagnose.diagnosis import Diagnosis, LayerDiagnosis
from tidnorm.diagnose.measure import Measurement
from tidnorm.diagnose.norms import batch_norms, token_norms
from tidnorm.diagnose.outputs import LossFn, OutputFn, Outputs
from tidnorm.diagnose.probe import probing
from tidnorm.masks import MaskFunction, check_mask_function


def diagnose(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    loss_fn: LossFn | None = None,
    output_fn: OutputFn | None = None,
    experiments: bool = True,
    mask: MaskFunction | None = None,
    mask_fn: Callable[[Any], Tensor] | None = None,
    train_batches: Iterable[Batch] | None = None,
) -> Diagnosis:
    """Compare a model as its norms work in training with the model in eval mode, and explain the gap.

    It takes tidnorm's layers and stock batch norms alike. The model is left untouched, also after an
    error, and nothing is communicated between ranks.

    Args:
        batches: Drawn as in training: the same size, padding and sorting. They are read once.
        loss_fn: `loss_fn(output, batch)`, for a model that does not return its loss. Items of a batch
            that the model has no parameter for, such as labels, go to this function only.
        output_fn: Picks the tensor to compare from the model's output. The default is the centred logits,
            else the first floating tensor.
        experiments: With False, measure only TID, the gap and the losses, in two passes.
        mask: As for `convert`, where the padding follows no known convention.
        mask_fn: The same from the whole batch, for a mask that is no argument of the model.
        train_batches: Some of the training data, if `batches` is other data. It settles whether the
            running statistics are stale or the data is unlike the training data.
    """
    model = unwrap(model)
    check_mask_function(mask)
    norms = batch_norms(model)
    watched = norms + token_norms(model) if experiments else norms
    if not (watched or token_norms(model) or any(isinstance(m, StockBatchNorm) for m in model.modules())):
        raise InputError(
            f"{type(model).__name__} has no norm to diagnose. If it was folded, scripted or exported, "
            "diagnose the model from before that step."
        )
    notes, spectra, found = advice.notes_on(model, norms), Spectra(), Investigation()
    with probing(model, watched) as probe:
        outputs = Outputs(output_fn, probe.sequence_first)
        measured = Measurement(probe, outputs, loss_fn)
        measured.run(read_cases(model, batches, mask, mask_fn), spectra.observe if experiments else None)
        gap, live = measured.gap.value, [norm for norm in measured.calls if norm.live]
        if experiments and live and math.isfinite(gap):
            ablation = Ablation(probe, outputs, measured.sample.items, live, gap, measured.costly)
            found = investigate(
                ablation, None if train_batches is None else read_cases(model, train_batches, mask, mask_fn)
            )
        layers = {}
        for norm in norms:
            tid = measured.tid(norm)
            layers[norm.name] = LayerDiagnosis(
                kind=type(norm.module).__name__,
                frozen=not norm.live,
                mean_tid=tid.mean_tid if tid else None,
                var_tid=tid.var_tid if tid else None,
                gap_share=found.shares.get(norm),
            )
    loss, loss_batch_stats = (
        map(fmean, zip(*measured.losses, strict=True)) if measured.losses else (None, None)
    )
    return Diagnosis(
        gap=gap,
        loss=loss,
        loss_batch_stats=loss_batch_stats,
        batches=measured.sample.seen,
        layers=layers,
        summary=advice.summary(norms, measured, found.findings),
        advice=advice.steps(model, norms, measured, found.findings, experiments),
        notes=notes + advice.notes_on_batches(norms, measured),
        findings=found.findings,
        batch_sizes=found.batch_sizes,
        conditioning=spectra.result(),
    )
