"""`fold`: trace, plan, rewrite, verify."""

import logging
import warnings
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from tidnorm._core import agreement
from tidnorm._core.batches import Batch, inputs_for
from tidnorm._core.errors import InputError, TidnormError
from tidnorm._core.isolation import copy_of
from tidnorm._core.models import device_of, dtype_of
from tidnorm._core.tensors import map_tensors
from tidnorm._core.ties import retie_equal, untie_all
from tidnorm.fold.constraints import constrain
from tidnorm.fold.graph import Affine, Graph
from tidnorm.fold.guard import rescaled_regions, switches_on, wiring_of
from tidnorm.fold.inventory import Inventory
from tidnorm.fold.modules import Absorbed, Layout, ScaleShift, StandIn
from tidnorm.fold.plan import Fate, Plan
from tidnorm.fold.record import Folding, FoldReport, put
from tidnorm.fold.rewrite import rewrite_maps
from tidnorm.fold.source import read_bounds, read_norms, unfinished_training
from tidnorm.fold.trace import trace
from tidnorm.layers import Norm

DEFAULT_MAX_SCALE = 4.0

Model = TypeVar("Model", bound=nn.Module)
_log = logging.getLogger("tidnorm")


def fold(
    model: Model, example: Batch, *, untie: bool = False, max_scale: float | None = DEFAULT_MAX_SCALE
) -> Model:
    """Return an eval-mode copy of `model` whose batch norms have gone into its weights.

    A norm that nothing can absorb becomes one multiply-add. The `tidnorm` logger says which and why, as does
    `fold_report(folded)`. The copy is checked against `model` on `example`, and `model` is left as it is.

    Args:
        example: A batch, called the way the model will be used. Its sizes do not matter.
        untie: Give a head that is tied to the embedding its own matrix, so that it can absorb the last norm.
        max_scale: In a Post-Norm model the residual stream is stored rescaled. Where a channel's factor, or
            its inverse, would pass this, a multiply-add restores the true values. The default is safe for a
            later cast to fp16 or int8. None removes every norm that can go.
    """
    if max_scale is not None and not max_scale >= 1:
        raise InputError(f"max_scale must be None or at least 1, not {max_scale!r}.")
    # A copy made in inference mode would be unusable outside it.
    with torch.inference_mode(False), torch.no_grad():
        folded = copy_of(model)
        report = _fold_in_place(folded, example, untie, max_scale)
    for note in report.notes:
        warnings.warn(note, stacklevel=2)
    _log.log(logging.WARNING if report.left else logging.INFO, "%s", replace(report, notes=[]))
    return cast(Model, folded)


def _fold_in_place(model: nn.Module, example: Batch, untie: bool, max_scale: float | None) -> FoldReport:
    norms, unfoldable = read_norms(model)
    _require_foldable(model, norms, unfoldable)
    notes = list(filter(None, [unfinished_training(model)]))
    expected = _expected_output(model, example)
    dtype = dtype_of(model)
    bounds = read_bounds(model)
    put(model, {name: _scale_shift(model, name, affine, dtype) for name, affine in norms.items()})
    ties = untie_all(model) if untie else []

    graph, switches = _trace_example(model, example)
    constrain(graph, model)
    plan = Plan(graph, norms, max_scale, dtype)
    biases = rewrite_maps(model, graph, plan)
    stored = {name: plan.stored_bounds(name, ends) for name, ends in bounds.items()}
    put(
        model, {name: _stand_in(model, name, plan.fates[name]).clamped_to(stored.get(name)) for name in norms}
    )
    untied = retie_equal(model, ties)

    staying = {name: fate.reason for name, fate in plan.fates.items() if fate.kind == "stays"}
    left = {name: f"one multiply-add stays, because {why}" for name, why in staying.items()} | unfoldable
    report = FoldReport(
        [name for name in norms if name not in staying], left, notes=notes, clamps=list(bounds)
    )
    wiring = wiring_of(graph, rescaled_regions(graph, dict(model.named_modules())))
    Folding(report, biases, _entries(model, graph, plan), wiring, switches, untied).attach(model)

    report.error, allowed = (
        agreement.distance(expected, agreement.all_outputs(model, example)),
        agreement.tolerance(model),
    )
    if not report.error <= allowed:
        raise TidnormError(
            f"The folded {type(model).__name__} differs from the original by {report.error:.1e} on the "
            f"example, more than the {allowed:.0e} allowed in {dtype}. Its output may depend on earlier "
            "calls, or part of it may be hidden from tracing (TorchScript, a C++ extension). "
            "If the cause is rounding, fold in a wider dtype or with a lower max_scale."
        )
    return report


def _trace_example(model: nn.Module, example: Batch) -> tuple[Graph, list[str]]:
    """The graph of the example's call, and the switches that it turns on."""
    inputs = inputs_for(model, example)
    args, kwargs = map_tensors(Tensor.clone, inputs.split())
    try:
        with agreement.exactly(model):
            graph, _ = trace(Inventory(model), lambda: model(*args, **kwargs), (args, kwargs))
    except (AttributeError, RuntimeError, TypeError) as error:
        raise TidnormError(
            f"{type(model).__name__} does not run once its norms are replaced ({error}). "
            "It may use a norm's attributes instead of calling it."
        ) from error
    return graph, switches_on(model, inputs.values)


def _require_foldable(model: nn.Module, norms: dict[str, Affine], unfoldable: dict[str, str]) -> None:
    kind = type(model).__name__
    if Folding.all_in(model):
        raise InputError(f"This {kind} is already folded, or a part of it is. Fold the original.")
    if "" in norms:
        raise InputError(f"A lone {kind} has no weights around it to fold into. Pass the whole model.")
    if not norms:
        found = next((f" ({name}: {why})" for name, why in unfoldable.items()), "")
        raise InputError(
            f"{kind} has no batch norm to fold{found}. "
            "Use tidnorm.convert before training, or tidnorm.distill on a trained model."
        )


def _expected_output(model: nn.Module, example: Batch) -> list[Tensor]:
    try:
        expected = agreement.all_outputs(model, example)
    except TidnormError:
        raise
    except Exception as error:
        raise InputError(
            f"{type(model).__name__} does not run on the example ({type(error).__name__}: {error}). "
            "Pass its input as a tensor, a tuple of positional arguments or a mapping of keywords."
        ) from error
    if not any(tensor.isfinite().any() for tensor in expected):
        raise InputError(
            f"{type(model).__name__} returns no finite tensor on the example, so folding cannot be checked."
        )
    return expected


def _scale_shift(model: nn.Module, name: str, affine: Affine, dtype: torch.dtype) -> ScaleShift:
    """A stand-in that computes what the norm does, where the norm is."""
    norm: Any = model.get_submodule(name)
    if isinstance(norm, Norm):
        layout = Layout(norm.channels_first, contiguous=not norm.channels_first)
    else:  # Stock norms keep an image's memory format.
        layout = Layout(channels_first=True, contiguous=isinstance(norm, nn.BatchNorm1d))
    device = device_of(norm)  # Its statistics are there.
    stand_in = ScaleShift(name, layout, len(affine.scale))
    stand_in.to(device, dtype if norm.weight is None else norm.weight.dtype)
    return stand_in.set(*affine).clamped_to(read_bounds(norm).get(""))


def _stand_in(model: nn.Module, name: str, fate: Fate) -> StandIn:
    traced = cast(ScaleShift, model.get_submodule(name))
    if fate.kind == "stays":
        return traced.set(*fate.affine)
    return Absorbed(name, traced.layout, onward=fate.kind == "onward").to(traced.weight)


def _entries(model: nn.Module, graph: Graph, plan: Plan) -> list[str]:
    """The model, and each part that hides rescaled tensors from its caller and so can be called alone."""
    parts = [
        name
        for name, values in graph.boundary.items()
        if not any(plan.stored_as(value) for value in values)
        and any(isinstance(inner, Absorbed) and inner.onward for inner in model.get_submodule(name).modules())
    ]
    return list(dict.fromkeys(["", *parts]))
