"""The CPU back end's rules on vectors of length C. `reference` states them in PyTorch."""

from math import isfinite, sqrt

import numpy as np

from tidnorm.kernels.contract import (
    BIAS_GRAD,
    CONSTANT,
    COUNT,
    DRIFT,
    FROZEN,
    GAIN,
    MAX_OFFSET,
    MAX_RATIO,
    MEAN,
    OFFSET,
    PASSES,
    PENALTY,
    PRIOR_MEAN,
    PRIOR_VAR,
    PULL_CAP,
    SHRINK_CAP,
    SKIPPED,
    SLOPE,
    VAR,
    WEIGHT_GRAD,
)
from tidnorm.kernels.cpu_memory import FLOAT, INTEGER, jit, pointer


@jit
def is_frozen(counters: int) -> bool:
    return pointer(counters, INTEGER, FROZEN)[0] != 0


@jit
def forward_rule(
    sums_at: int, parts: int, width: int, state: tuple[int, ...], rule: tuple[float, ...], stats_at: int
) -> None:
    eps, _, _, mean_weight, std_weight, var_weight, renorm_after, _ = rule
    sums, stats = pointer(sums_at, FLOAT, 0), pointer(stats_at, FLOAT, 0)
    count, means, variances = 0.0, np.zeros(width), np.zeros(width)
    for part in range(0, 3 * width * parts, 3 * width):
        if sums[part] > 0:
            count += sums[part]
            share = sums[part] / count
            for c in range(width):
                step = sums[part + width + c] - means[c]
                means[c] += share * step
                variances[c] += share * (
                    sums[part + 2 * width + c] + (1 - share) * step * step - variances[c]
                )

    running_mean, running_var = pointer(state[0], FLOAT, 0), pointer(state[1], FLOAT, 0)
    count = count if count >= 2 else 0.0
    first = count > 0 and pointer(state[2], INTEGER, 0)[0] == 0
    for c in range(width):
        stats[COUNT * width + c] = count
        stats[MEAN * width + c] = means[c] if count > 0 else running_mean[c]
        stats[VAR * width + c] = variances[c] if count > 0 else running_var[c]
    for c in range(width):
        stats[PRIOR_MEAN * width + c] = means[c] if first else running_mean[c]
        stats[PRIOR_VAR * width + c] = variances[c] if first else running_var[c]

    ramp = (pointer(state[3], INTEGER, PASSES)[0] + 1 - renorm_after) / max(renorm_after, 1e-9)
    max_ratio = 1 + (MAX_RATIO - 1) * min(max(ramp / 7, 0.0), 1.0)
    max_offset = MAX_OFFSET * min(max(ramp / 4, 0.0), 1.0)
    # Results go through an array of their own: the loop vectorises only if its stores cannot alias its loads.
    results = np.empty((width, 4), np.float32)
    for c in range(width):
        var, prior_var = stats[VAR * width + c], stats[PRIOR_VAR * width + c]
        std, prior_std = sqrt(var + eps), sqrt(prior_var + eps)
        inverse = 1 / prior_std
        mean_gap, std_gap = (
            np.float64(stats[MEAN * width + c]) - stats[PRIOR_MEAN * width + c],
            std - prior_std,
        )
        results[c, 0] = min(max(std * inverse, 1 / max_ratio), max_ratio) / std
        results[c, 1] = min(max(mean_gap * inverse, -max_offset), max_offset)
        results[c, 2] = (mean_gap * mean_gap + std_gap * std_gap) * inverse * inverse
        results[c, 3] = (
            mean_weight * mean_gap * mean_gap
            + std_weight * std_gap * std_gap
            + var_weight * abs(var - prior_var)
        )
    for column, row in enumerate((GAIN, OFFSET, DRIFT, PENALTY)):
        for c in range(width):
            stats[row * width + c] = results[c, column]


@jit
def backward_rule(
    sums_at: int, parts: int, width: int, stats_at: int, weight_at: int, penalty_grad_at: int,
    rule: tuple[float, ...], grads_at: int,
) -> None:  # fmt: skip
    eps, _, strength, mean_weight, std_weight, var_weight, _, _ = rule
    sums, stats = pointer(sums_at, FLOAT, 0), pointer(stats_at, FLOAT, 0)
    weight, grads = pointer(weight_at, FLOAT, 0), pointer(grads_at, FLOAT, 0)
    totals = np.zeros(3 * width)
    for part in range(0, 3 * width * parts, 3 * width):
        for c in range(3 * width):
            totals[c] += sums[part + c]

    count = stats[COUNT * width]
    share = 1 / count if count > 0 else 0.0
    pull = drift = energy = 0.0
    if strength and count > 0:
        for c in range(width):
            drift += stats[DRIFT * width + c]
            energy += totals[2 * width + c]
        pull = min(strength, PULL_CAP / sqrt(drift / width)) * sqrt(energy / width * share)
    push = 2 * pointer(penalty_grad_at, FLOAT, 0)[0] * share if penalty_grad_at else 0.0

    results = np.empty((width, 2), np.float32)
    for c in range(width):
        var, prior_var = stats[VAR * width + c], stats[PRIOR_VAR * width + c]
        std, prior_std = sqrt(var + eps), sqrt(prior_var + eps)
        inverse, prior_inverse = 1 / std, 1 / prior_std
        mean_gap, std_gap = (
            np.float64(stats[MEAN * width + c]) - stats[PRIOR_MEAN * width + c],
            std - prior_std,
        )
        scale = stats[GAIN * width + c] * share * (weight[c] if weight_at else 1.0)
        shrink = min(np.float64(stats[DRIFT * width + c]), SHRINK_CAP)
        results[c, 0] = (
            -scale * totals[c] + (pull * prior_inverse * prior_inverse + push * mean_weight) * mean_gap
        )
        results[c, 1] = (
            -scale * totals[width + c] * inverse * inverse
            + pull * (std_gap * prior_inverse - shrink) * prior_inverse * inverse
            + push * (std_weight * std_gap * inverse + var_weight * np.sign(var - prior_var))
        )
    for c in range(width):
        grads[WEIGHT_GRAD * width + c] = (
            stats[GAIN * width + c] * totals[width + c] + stats[OFFSET * width + c] * totals[c]
        )
        grads[BIAS_GRAD * width + c] = totals[c]
    for c in range(width):
        grads[CONSTANT * width + c] = results[c, 0] if count > 0 else FLOAT
        grads[SLOPE * width + c] = results[c, 1] if count > 0 else FLOAT


@jit
def update(stats_at: int, width: int, state: tuple[int, ...], rule: tuple[float, ...]) -> None:
    eps, momentum, _, _, _, _, _, freeze_after = rule
    stats = pointer(stats_at, FLOAT, 0)
    running_mean, running_var = pointer(state[0], FLOAT, 0), pointer(state[1], FLOAT, 0)
    tracked, counters, tid_sums = (
        pointer(state[2], INTEGER, 0),
        pointer(state[3], INTEGER, 0),
        pointer(state[4], FLOAT, 0),
    )
    started = tracked[0] > 0
    if stats[COUNT * width] == 0:
        return
    mean_gap = std_gap = size = 0.0
    for c in range(width):
        prior_var = stats[PRIOR_VAR * width + c] + eps
        mean_gap += (np.float64(stats[MEAN * width + c]) - stats[PRIOR_MEAN * width + c]) ** 2
        std_gap += (sqrt(stats[VAR * width + c] + eps) - sqrt(prior_var)) ** 2
        size += prior_var
    if not isfinite(mean_gap + std_gap):
        counters[SKIPPED] += 1
    else:
        rate = momentum if started else 1.0
        for c in range(width):
            running_mean[c] = (1 - rate) * running_mean[c] + rate * stats[MEAN * width + c]
            running_var[c] = (1 - rate) * running_var[c] + rate * stats[VAR * width + c]
        tracked[0] += 1
        if started:
            tid_sums[0] += sqrt(mean_gap / size)
            tid_sums[1] += sqrt(std_gap / size)
            tid_sums[2] += 1
    counters[PASSES] += 1
    if counters[PASSES] >= freeze_after and tracked[0] > 0:
        counters[FROZEN] = 1
