"""`distill`: a trained model's norms become frozen batch norms, and its outputs stay."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from torch import nn

from tidnorm._core.batches import Batch, call
from tidnorm._core.errors import InputError
from tidnorm._core.huggingface.models import transcribes
from tidnorm._core.isolation import isolated
from tidnorm._core.models import dtype_of, unwrap
from tidnorm.distill.checkpoint import Checkpoint
from tidnorm.distill.data import Data
from tidnorm.distill.examples import Examples
from tidnorm.distill.fidelity import Fidelity, by_transcripts, compare, overflows_in_bf16
from tidnorm.distill.outputs import Reader, named_outputs
from tidnorm.distill.recipe import Recipe, default_steps, steps_for_data
from tidnorm.distill.report import DistillError, DistillReport, worst_output
from tidnorm.distill.teacher_student import TeacherStudent
from tidnorm.distill.training import Training
from tidnorm.layers.recognise import TokenNorm, find_norms
from tidnorm.masks import MaskFunction, check_mask_function

DEFAULT_TOLERANCE = 0.1

_REPORT = "_tidnorm_distill_report"
_HOPELESS = 5  # Times the tolerance, a quarter of the way through.
_BATCHES_OF_A_LOOK = 8


def distill(
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    steps: int | None = None,
    keep: int | str = 0,
    clamp: bool = True,
    output_fn: Callable[[Any], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    progress: bool = True,
    mask: MaskFunction | None = None,
) -> nn.Module:
    """Return an eval-mode copy of a trained model whose LayerNorms and RMSNorms are frozen batch norms.

    The copy learns to give the model's own outputs, so `batches` need no labels. Some are held out, and
    `distill_report` gives the distance on those. The copy can be fine-tuned further, and folded.

    Args:
        batches: Inputs like those that the model will get. They are read once, as far as the run needs.
        steps: Gradient steps. The default follows from the size of the model and of the data.
        keep: How many norms stay, those whose removal costs most, or a glob of their names.
        clamp: Hold each replaced norm's input within the range that the teacher's norm gives, so that no
            input makes the activations run away. Each clamp stays after `fold`.
        output_fn: Picks the tensor, or the mapping of tensors, to match from the model's output. By default,
            every floating-point output.
        checkpoint: A file for the run's state, written every two minutes and on Ctrl-C. The same call
            resumes from it, and so does one with more steps. It is left in place.
        tolerance: The largest share of the teacher's quality on the held-out inputs that may be lost.
        progress: Show the time left and the held-out distance on standard error.
        mask: As for `convert`, where the padding follows no known convention.

    Raises:
        DistillError: The copy is past `tolerance`, or gives a non-finite output where the model does not.
    """
    read = named_outputs if output_fn is None else lambda output, _: named_outputs(output_fn(output))
    options: dict[str, Any] = {"steps": steps, "keep": keep, "clamp": clamp, "tolerance": tolerance}
    return distill_reading(
        read, model, batches, checkpoint=checkpoint, progress=progress, mask=mask, **options
    )


def distill_reading(
    read: Reader,
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    steps: int | None = None,
    keep: int | str = 0,
    clamp: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    progress: bool = True,
    mask: MaskFunction | None = None,
) -> nn.Module:
    """`distill`, for outputs that are read with the help of the batch, as a pooling is."""
    model = unwrap(model)
    norms = find_norms(model)
    check_mask_function(mask)
    _check_options(model, norms, steps, keep, tolerance)
    kept = [name for name in norms if fnmatchcase(name, keep)] if isinstance(keep, str) else keep
    recipe = Recipe()
    with isolated(model):
        usual = default_steps(model)
        examples = Examples(model, mask is not None, _token_counter(model, norms))
        data = Data(model, examples, batches, steps or usual, recipe)
        recipe = recipe.for_signals() if data.holds_signals else recipe
        planned = steps or steps_for_data(usual, data.steps_per_epoch, data.holds_signals)
        saved = None if checkpoint is None else Checkpoint(checkpoint, model, data.signature)
        planned = saved.plan(planned, chosen=steps is not None) if saved else planned
        pair = TeacherStudent(model, norms, next(data.held_out()), mask, read)
        training = Training(pair, data, recipe, planned, saved, progress)

        def is_hopeless() -> bool:
            found = compare(model, pair.result(model), islice(data.held_out(), _BATCHES_OF_A_LOOK), pair)
            return not _lost(worst_output(found)[1]) <= _HOPELESS * tolerance

        training.run(kept, clamp, is_hopeless)
        result = pair.result(model)
        report = _assess(model, result, pair, data, training)
    setattr(result, _REPORT, report)
    _require_whole(result, report, tolerance, planned)
    if progress:
        print(report.summary, file=sys.stderr)
    return result


def distill_report(model: nn.Module) -> DistillReport:
    """What `distill` measured on the model that it returned, before any further training."""
    report = getattr(unwrap(model), _REPORT, None)
    if report is None:
        raise InputError(f"This {type(model).__name__} was not returned by distill, so it has no report.")
    return report


def _check_options(
    model: nn.Module, norms: Mapping[str, TokenNorm], steps: object, keep: object, tolerance: float
) -> None:
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise InputError(f"steps must be a whole number of at least 1, not {steps!r}.")
    if not tolerance > 0:
        raise InputError(f"tolerance must be positive, not {tolerance!r}.")
    if not norms:
        raise InputError(
            f"{type(model).__name__} has no LayerNorm or RMSNorm module to replace. "
            "If it is already distilled or converted, fold it."
        )
    kept = sum(fnmatchcase(name, keep) for name in norms) if isinstance(keep, str) else keep
    if isinstance(keep, str) and not kept:
        raise InputError(f"keep={keep!r} matches none of the model's norms, such as {next(iter(norms))}.")
    if type(kept) is not int or not 0 <= kept < len(norms):
        raise InputError(
            f"keep must be a number from 0 to {len(norms) - 1}, or a glob that leaves one of the model's "
            f"{len(norms)} norms to replace, not {keep!r}."
        )


def _token_counter(model: nn.Module, norms: Mapping[str, TokenNorm]) -> Callable[[Batch], int]:
    def count(batch: Batch) -> int:
        """The upper quartile of what the norms see: an encoder's tokens, or an early stage's."""
        rows: list[int] = []
        with ExitStack() as hooks:
            for name, norm in norms.items():
                hook = lambda _, args, width=norm.width: rows.append(args[0].numel() // width)  # noqa: E731
                hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(hook))
            call(model, batch, dtype_of(model))
        return sorted(rows)[len(rows) * 3 // 4] if rows else 1

    return count


def _assess(
    model: nn.Module, result: nn.Module, pair: TeacherStudent, data: Data, training: Training
) -> DistillReport:
    outputs = compare(model, result, data.held_out(), pair)
    first = next(iter(outputs))
    if transcribes(model) and first == "logits":
        outputs[first] = by_transcripts(outputs[first], model, result, data.held_out())
    checks = data.augmentation.checks() if data.augmentation else {}
    odd = {kind: compare(model, result, some, pair) for kind, some in checks.items()}
    overflows = [kind for kind, found in odd.items() if not all(row.finite for row in found.values())]
    if checks and not overflows:
        overflows = [f"{kind} in bfloat16" for kind in overflows_in_bf16(result, checks, pair)]
    replaced = {name: stand_in for name, stand_in in pair.stand_ins.items() if not stand_in.kept}
    return DistillReport(
        held_out=outputs[first],
        outputs=outputs,
        odd={kind: found[first] for kind, found in odd.items()},
        overflows=overflows,
        norms=list(replaced),
        kept=[name for name in pair.stand_ins if name not in replaced],
        harm=training.harm,
        clamps=sum(stand_in.bounds is not None for stand_in in replaced.values()),
        steps=training.step,
        tokens=training.tokens,
    )


def _lost(row: Fidelity) -> float:
    return row.lost if row.finite else float("nan")


def _require_whole(student: nn.Module, report: DistillReport, tolerance: float, planned: int) -> None:
    name, worst = worst_output(report.outputs)
    way_out = "Give it more steps, more varied inputs, or some norms to keep"
    if not worst.finite or report.overflows:
        inputs = ", ".join(report.overflows) if worst.finite else "held-out"
        problem = f"gives a NaN or an infinity on some inputs ({inputs})"
    elif worst.lost > tolerance:
        problem = (
            f"loses {worst.lost:.1%} of its teacher's quality in {name} on the held-out inputs "
            f"({worst.task} agreement {worst.agreement:.1%})"
        )
        way_out += f", or accept it with a tolerance above {worst.lost:.3g}"
    elif report.steps < planned:
        problem = "has a loss that is no longer finite"
    else:
        return
    when = f"{report.steps:,}" + f" of {planned:,}" * (report.steps < planned)
    error = DistillError(
        f"After {when} steps the distilled model {problem}, so it is not returned. {way_out}."
    )
    error.student = student
    raise error
