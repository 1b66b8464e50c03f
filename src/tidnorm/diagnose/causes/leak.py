"""Future tokens leaking in a causal model: change the later tokens, and watch the earlier outputs."""

from dataclasses import replace

import torch
from torch import Tensor

from tidnorm.diagnose import thresholds
from tidnorm.diagnose.calls import Intervention, as_in_eval, as_in_training
from tidnorm.diagnose.cases import Case
from tidnorm.diagnose.causes.ablation import Ablation, finding
from tidnorm.diagnose.diagnosis import Finding
from tidnorm.diagnose.outputs import Distance, Output
from tidnorm.masks.names import is_target

_BATCHES = 4
_ROUNDING = 1e-4  # A change in the output below this is none.

Axes = tuple[int, int]  # Batch and time.


def check_leak(ablation: Ablation) -> Finding:
    try:
        return _check(ablation)
    except (RuntimeError, ValueError, IndexError) as error:  # Say, for a count of image placeholders.
        return finding("leak", None, f"The model refuses replaced tokens ({type(error).__name__}).")


def _check(ablation: Ablation) -> Finding:
    # In an encoder-decoder only the target's side is causal.
    for name in sorted(ablation.cases[0].content(), key=lambda name: not is_target(name)):
        for axes in ((0, 1), (1, 0), (0, -1)):
            if not _is_causal(ablation, name, axes):
                continue
            effect = _influence(ablation, name, axes, as_in_training, backward=True, batches=_BATCHES) or 0.0
            return finding(
                "leak",
                effect >= thresholds.LEAK,
                f"Replacing the later half of {name} leaves the earlier outputs unchanged in eval mode, "
                f"and moves them by {effect:.1%} on batch statistics.",
                effect,
            )
    return finding("leak", None, "The model is not causal.")


def _is_causal(ablation: Ablation, name: str, axes: Axes) -> bool:
    """In eval mode the past reaches the future, unlike in a per-token model, but not the reverse."""
    backward = _influence(ablation, name, axes, as_in_eval, backward=True, batches=1)
    if backward is None or not backward < _ROUNDING:
        return False
    forward = _influence(ablation, name, axes, as_in_eval, backward=False, batches=1) or 0.0
    return forward > 100 * backward  # Both are faint in a model that has hardly been trained.


def _influence(
    ablation: Ablation, name: str, axes: Axes, intervention: Intervention, backward: bool, batches: int
) -> float | None:
    """How far replacing one half of the input moves the other half of the output, if the two align."""
    cases = [case for case in ablation.cases if _is_sequence(case, name, axes)]
    distance, generator = Distance(), torch.Generator().manual_seed(0)
    for case, donor in list(zip(cases, cases[1:] + cases[:1], strict=True))[:batches]:
        tokens = case.content()[name].clone()
        view, spares = tokens.movedim(axes, (0, 1)), donor.content()[name].movedim(axes, (0, 1))
        real, spares = _real(case, name, view), spares[_real(donor, name, spares)]
        later = 2 * real.cumsum(1) > real.sum(1, keepdim=True) + 1
        changed, watched = real & (later == backward), real & (later != backward)
        before = _at(ablation.output(case, intervention), watched, axes)
        if before is None or spares.shape[1:] != view.shape[2:] or not len(spares):
            return None
        view[changed] = spares[torch.randint(len(spares), (int(changed.sum()),), generator=generator)]
        after = _at(
            ablation.output(replace(case, inputs=case.inputs.changed({name: tokens})), intervention),
            watched,
            axes,
        )
        if after is None:
            return None
        distance.add(before, after)
    return distance.value if cases else None


def _is_sequence(case: Case, name: str, axes: Axes) -> bool:
    tensor = case.content().get(name)
    if tensor is None or tensor.ndim not in ((3,) if -1 in axes else (2, 3)):
        return False
    return tensor.shape[axes[1]] >= 4 and (tensor.ndim == 3 or not tensor.is_floating_point())


def _real(case: Case, name: str, tokens: Tensor) -> Tensor:
    masks = (mask for mask in case.masks_for(is_target(name)) if mask.shape == tokens.shape[:2])
    return next(masks, tokens.new_ones(tokens.shape[:2], dtype=torch.bool))


def _at(output: Output, tokens: Tensor, axes: Axes) -> Output | None:
    """The output on these tokens, if it has a value for each."""
    values = output.values
    for layout in ((0, 1),) if output.real is not None else (axes, (0, 1), (0, -1)):
        if (values.shape[layout[0]], values.shape[layout[1]]) == tokens.shape:
            return Output(values.movedim(layout, (0, 1)).reshape(*tokens.shape, -1), tokens, output.is_logits)
    return None
