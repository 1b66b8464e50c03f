"""Padding counted in the statistics: give the layers the mask that they lack, and see the output move."""

from statistics import fmean

from tidnorm.diagnose import thresholds
from tidnorm.diagnose.calls import NormCall, statistics_of
from tidnorm.diagnose.causes.ablation import Ablation, finding, on_batch, using
from tidnorm.diagnose.diagnosis import Finding

on_real_tokens = using(lambda call: statistics_of(call.x, call.real))


def check_padding(ablation: Ablation) -> Finding:
    counted = ablation.collect(on_batch, _padding_counted)
    if not counted and all(mask.all() for case in ablation.cases for mask in case.masks.values()):
        return finding("padding", None, "No padding was found in these batches.")
    if not counted:
        return finding("padding", False, "No norm was seen to count the padding.")
    (effect,) = ablation.distances(on_batch, on_real_tokens)
    share = fmean(share for shares in counted.values() for share in shares.values())
    layers = len({norm for norm, _ in counted})
    return finding(
        "padding",
        effect >= thresholds.PADDING,
        f"{layers} of {len(ablation.norms)} norms take no mask, and {share:.0%} of what they count is "
        f"padding. Leaving it out moves the output on real tokens by {effect:.1%}.",
        effect,
    )


def _padding_counted(call: NormCall) -> float | None:
    return None if call.mask is not None or call.real is None else 1 - float(call.real.float().mean())
