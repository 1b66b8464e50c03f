"""Padding counted in the statistics: give the layers the mask that they lack, and see the output move."""

from statistics import fmean

from tidnorm.diagnostics import thresholds
from tidnorm.diagnostics.causes.lab import Lab, finding, on_batch, using
from tidnorm.diagnostics.diagnosis import Finding
from tidnorm.diagnostics.visits import Visit, statistics_of

on_real_tokens = using(lambda visit: statistics_of(visit.x, visit.real))


def check_padding(lab: Lab) -> Finding:
    if all(mask.all() for case in lab.cases for mask in case.masks.values()):
        return finding("padding", None, "No padding was found in these batches.")
    counted = lab.collect(on_batch, _padding_counted)
    if not counted:
        return finding("padding", False, "No norm was seen to count the padding.")
    (effect,) = lab.distances(on_batch, on_real_tokens)
    share = fmean(share for shares in counted.values() for share in shares.values())
    layers = len({site for site, _ in counted})
    return finding(
        "padding",
        effect >= thresholds.PADDING,
        f"{layers} of {len(lab.sites)} norms take no mask, and {share:.0%} of what they count is padding. "
        f"Leaving it out moves the output on real tokens by {effect:.1%}.",
        effect,
    )


def _padding_counted(visit: Visit) -> float | None:
    return None if visit.mask is not None or visit.real is None else 1 - float(visit.real.float().mean())
