"""`distill`: a trained model's norms become frozen batch norms, and its outputs stay."""

import os
import sys
from collections.abc import Iterable

from torch import Tensor, nn

from tidnorm._core.batches import Batch
from tidnorm._core.errors import InputError, TidnormError
from tidnorm._core.isolation import isolated
from tidnorm._core.models import unwrap
from tidnorm.distill.checkpoint import Checkpoint
from tidnorm.distill.data import Data
from tidnorm.distill.fidelity import DistillReport, compare, overflows_in_bf16
from tidnorm.distill.recipe import Recipe, default_steps, steps_for_data
from tidnorm.distill.teacher_student import TeacherStudent
from tidnorm.distill.training import Training
from tidnorm.layers.recognise import find_norms
from tidnorm.masks import MaskFunction, check_mask_function

_REPORT = "_tidnorm_distill_report"


def distill(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    steps: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    tolerance: float = 0.5,
    progress: bool = True,
    mask: MaskFunction | None = None,
) -> nn.Module:
    """Return an eval-mode copy of a trained model whose LayerNorms and RMSNorms are frozen batch norms.

    The copy learns to give the model's own outputs, so `batches` need no labels. Some are held out, and
    `distill_report` gives the distance on those. The copy can be fine-tuned further, and folded.

    Args:
        batches: Inputs like those that the model will get. They are read once, as far as the run needs.
        steps: Gradient steps. The default follows from the size of the model and of the data.
        checkpoint: A file for the run's state, written every two minutes and on Ctrl-C. The same call
            resumes from it. It is left in place.
        tolerance: The largest relative error, and KL in nats, on the held-out batches that is not a failure.
        progress: Show the progress and the held-out distance on standard error.
        mask: As for `convert`, where the padding follows no known convention.

    Raises:
        TidnormError: The copy is past `tolerance`, or gives a non-finite output where the model does not.
    """
    model = unwrap(model)
    check_mask_function(mask)
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise InputError(f"steps must be a whole number of at least 1, not {steps!r}.")
    if not tolerance > 0:
        raise InputError(f"tolerance must be positive, not {tolerance!r}.")
    if not (norms := find_norms(model)):
        raise InputError(
            f"{type(model).__name__} has no LayerNorm or RMSNorm module to replace. "
            "If it is already distilled or converted, fold it."
        )
    recipe = Recipe()
    with isolated(model):
        data = Data(model, batches, steps or default_steps(model), recipe, as_given=mask is not None)
        planned = steps or steps_for_data(default_steps(model), data.steps_per_epoch)
        saved = None if checkpoint is None else Checkpoint(checkpoint, model, data.signature, planned)
        pair = TeacherStudent(model, norms, data.held_out[0], mask)
        training = Training(pair, data, recipe, planned)
        training.run(saved, progress)
        result = pair.result(model).eval()
        report = _assess(model, result, pair, data, training)
    _require_whole(report, tolerance)
    setattr(result, _REPORT, report)
    if progress:
        print(report.summary, file=sys.stderr)
    return result


def distill_report(model: nn.Module) -> DistillReport:
    """What `distill` measured on the model that it returned, before any further training."""
    report = getattr(unwrap(model), _REPORT, None)
    if report is None:
        raise InputError(f"This {type(model).__name__} was not returned by distill, so it has no report.")
    return report


def _assess(
    model: nn.Module, result: nn.Module, pair: TeacherStudent, data: Data, training: Training
) -> DistillReport:
    def mask_of(batch: Batch, output: Tensor) -> Tensor | None:
        return pair.study(batch).mask_for(output)

    checks = data.odd.checks() if data.odd else {}
    logits = pair.gives_logits
    odd = {kind: compare(model, result, some, mask_of, logits) for kind, some in checks.items()}
    overflows = [kind for kind, fidelity in odd.items() if not fidelity.finite]
    if checks and not overflows:
        overflows = [f"{kind} in bfloat16" for kind in overflows_in_bf16(result, checks)]
    return DistillReport(
        held_out=compare(model, result, data.held_out, mask_of, logits),
        odd=odd,
        overflows=overflows,
        norms=list(pair.stand_ins),
        steps=training.step,
        tokens=training.tokens,
    )


def _require_whole(report: DistillReport, tolerance: float) -> None:
    held_out = report.held_out
    if not held_out.finite or report.overflows:
        inputs = ", ".join(report.overflows) if held_out.finite else "held-out"
        problem, way_out = f"gives a NaN or an infinity on some inputs ({inputs})", ""
    elif held_out.error > tolerance or (held_out.measure == "kl" and held_out.mean > tolerance):
        kl = f" and a KL of {held_out.mean:.3g} nats" if held_out.measure == "kl" else ""
        problem = f"has a relative error of {held_out.error:.3g}{kl} on the held-out inputs"
        way_out = f", or accept it with a tolerance above {tolerance:g}"
    else:
        return
    raise TidnormError(
        f"After {report.steps:,} steps the distilled model {problem}, so it is not returned. "
        f"Give it more steps or more varied inputs{way_out}."
    )
