"""Measure a model's train/eval gap, and find its causes."""

import math
from collections.abc import Iterable
from statistics import fmean

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tidnorm.batches import Batch
from tidnorm.diagnostics import advice
from tidnorm.diagnostics.cases import MaskFn, read_cases
from tidnorm.diagnostics.causes import Investigation, investigate
from tidnorm.diagnostics.causes.lab import Lab
from tidnorm.diagnostics.conditioning import Spectra
from tidnorm.diagnostics.diagnosis import Diagnosis, LayerDiagnosis
from tidnorm.diagnostics.measure import Measurement
from tidnorm.diagnostics.outputs import LossFn, OutputFn, Outputs
from tidnorm.diagnostics.probe import probing
from tidnorm.diagnostics.sites import batch_norm_sites, token_norm_sites
from tidnorm.errors import InputError
from tidnorm.wrappers import unwrap


def diagnose(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    loss_fn: LossFn | None = None,
    output_fn: OutputFn | None = None,
    experiments: bool = True,
    mask_fn: MaskFn | None = None,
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
        mask_fn: Gives a batch's (batch, time) mask, True on real tokens, where it is not found unaided.
        train_batches: Some of the training data, if `batches` is other data. It settles whether the
            running statistics are stale or the data is unlike the training data.
    """
    model = unwrap(model)
    sites = batch_norm_sites(model)
    watched = sites + token_norm_sites(model) if experiments else sites
    if not (watched or token_norm_sites(model) or any(isinstance(m, _BatchNorm) for m in model.modules())):
        raise InputError(
            f"{type(model).__name__} has no norm to diagnose. If it was folded, scripted or exported, "
            "diagnose the model from before that step."
        )
    notes, spectra, found = advice.notes_on(model, sites), Spectra(), Investigation()
    with probing(model, watched) as probe:
        outputs = Outputs(output_fn, probe.sequence_first)
        measured = Measurement(probe, outputs, loss_fn)
        measured.run(read_cases(model, batches, mask_fn), spectra.observe if experiments else None)
        gap, live = measured.gap.value, [site for site in measured.calls if site.live]
        if experiments and live and math.isfinite(gap):
            lab = Lab(probe, outputs, measured.sample.cases, live, gap, measured.costly)
            found = investigate(lab, None if train_batches is None else read_cases(model, train_batches))
        layers = {}
        for site in sites:
            tid = measured.tid(site)
            layers[site.name] = LayerDiagnosis(
                kind=type(site.module).__name__,
                frozen=not site.live,
                mean_tid=tid.mean_tid if tid else None,
                var_tid=tid.var_tid if tid else None,
                gap_share=found.shares.get(site),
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
        summary=advice.summary(sites, measured, found.findings),
        advice=advice.steps(model, sites, measured, found.findings, experiments),
        notes=notes + advice.notes_on_batches(sites, measured),
        findings=found.findings,
        batch_sizes=found.batch_sizes,
        conditioning=spectra.result(),
    )
