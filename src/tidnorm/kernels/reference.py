"""The back end in plain PyTorch. It runs on any device, never waits for it, and defines the others."""

import torch
from torch import Tensor

from tidnorm.kernels.contract import (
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
    PRIOR_VAR,
    PULL_CAP,
    SHRINK_CAP,
    SLOPE,
    Rule,
    State,
)


def forward_sums(x: Tensor, mask: Tensor | None, counters: Tensor | None) -> Tensor:
    x = _rows(x).to(torch.promote_types(x.dtype, torch.float32))
    count = x.new_full((), len(x)) if mask is None else mask.sum().to(x.dtype)
    divisor = count.clamp(min=1)
    rough = _on_real_rows(x, mask).sum(0) / divisor
    centred = _on_real_rows(x - rough, mask)
    rest = centred.sum(0) / divisor
    var = (centred.square().sum(0) / divisor - rest.square()).clamp(min=0)
    sums = torch.stack([count.expand_as(var), rough + rest, var])[None]
    return sums if counters is None else torch.where(counters[FROZEN] > 0, 0, sums)


def merge(sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Join the parts' counts, means and variances."""
    if len(sums) == 1:
        return sums[0, 0], sums[0, 1], sums[0, 2]
    counts, means, variances = sums.unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    rough = (shares * means).sum(0)
    mean = rough + (shares * (means - rough)).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


def forward_map(
    x: Tensor,
    mask: Tensor | None,
    sums: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    state: State,
    rule: Rule,
    out: Tensor | None,
) -> Tensor:
    count, mean, var = merge(sums)
    empty = count < 2
    count = torch.where(empty, 0, count)
    first = (state.tracked == 0) & ~empty
    running_mean, running_var = state.mean.to(mean.dtype), state.var.to(mean.dtype)
    prior_mean, prior_var = torch.where(first, mean, running_mean), torch.where(first, var, running_var)
    mean, var = torch.where(empty, prior_mean, mean), torch.where(empty, prior_var, var)
    std, prior_std = (var + rule.eps).sqrt(), (prior_var + rule.eps).sqrt()

    ramp = ((state.counters[PASSES] + 1).to(mean.dtype) - rule.renorm_after) / max(rule.renorm_after, 1e-9)
    max_ratio = 1 + (MAX_RATIO - 1) * (ramp / 7).clamp(0, 1)
    max_offset = MAX_OFFSET * (ramp / 4).clamp(0, 1)
    gain = (std / prior_std).clamp(1 / max_ratio, max_ratio) / std
    offset = ((mean - prior_mean) / prior_std).clamp(-max_offset, max_offset)

    mean_gap, std_gap = (mean - prior_mean).square(), (std - prior_std).square()
    drift = (mean_gap + std_gap) / prior_std.square()
    penalty = (
        rule.mean_weight * mean_gap + rule.std_weight * std_gap + rule.var_weight * (var - prior_var).abs()
    )
    stats = torch.stack([count, mean, var, prior_mean, prior_var, gain, offset, drift, penalty])
    if out is not None:
        out.copy_(output(x, mask, stats, weight, bias).view_as(out))
    return stats


def output(
    x: Tensor, mask: Tensor | None, stats: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The forward map, in the dtype of `stats`."""
    scale, shift = _weighted(stats[GAIN], weight), _weighted(stats[OFFSET], weight)
    return _centred(x, mask, stats) * scale + (shift if bias is None else shift + bias)


def backward_sums(dy: Tensor, x: Tensor, mask: Tensor | None, stats: Tensor, weight: Tensor | None) -> Tensor:
    dy = _rows(dy).to(stats.dtype)
    energy = _on_real_rows(_weighted(dy, weight), mask).square().sum(0)
    return torch.stack([dy.sum(0), (dy * _centred(_rows(x), mask, stats)).sum(0), energy])[None]


def backward_map(
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    sums: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    penalty_grad: Tensor | None,
    state: State | None,
    rule: Rule,
    out: Tensor | None,
) -> Tensor:
    totals = sums.sum(0)
    count, mean, var, prior_mean, prior_var = stats[: PRIOR_VAR + 1]
    std, prior_std = (var + rule.eps).sqrt(), (prior_var + rule.eps).sqrt()
    share = 1 / count.clamp(min=1)
    scale = _weighted(stats[GAIN], weight)
    constant = -scale * totals[0] * share
    slope = -scale * totals[1] * share / std.square()
    if rule.strength:
        pull = (PULL_CAP * stats[DRIFT].mean().rsqrt()).clamp(max=rule.strength)
        pull = pull * (totals[2].mean() * share).sqrt()
        constant += pull * (mean - prior_mean) / prior_std.square()
        slope += (
            pull * ((std - prior_std) / prior_std - stats[DRIFT].clamp(max=SHRINK_CAP)) / (prior_std * std)
        )
    if penalty_grad is not None:
        pull = 2 * penalty_grad[0] * share
        constant += pull * rule.mean_weight * (mean - prior_mean)
        slope += pull * (
            rule.std_weight * (std - prior_std) / std + rule.var_weight * (var - prior_var).sign()
        )
    grads = torch.cat(
        [parameter_grads(totals, stats), torch.where(count > 0, torch.stack([constant, slope]), 0)]
    )
    if out is not None:
        out.copy_(input_grad(_rows(dy), _rows(x), mask, stats, weight, grads).view_as(out))
    if state is not None:
        update(stats, state, rule)
    return grads


def parameter_grads(totals: Tensor, stats: Tensor) -> Tensor:
    """(2, C): the gradients of weight and bias."""
    return torch.stack([stats[GAIN] * totals[1] + stats[OFFSET] * totals[0], totals[0]])


def input_grad(
    dy: Tensor, x: Tensor, mask: Tensor | None, stats: Tensor, weight: Tensor | None, grads: Tensor
) -> Tensor:
    """The backward map, in the dtype of `stats`."""
    through_statistics = grads[CONSTANT] + grads[SLOPE] * (x - stats[MEAN])
    return dy * _weighted(stats[GAIN], weight) + _on_real_rows(through_statistics, mask)


def update(stats: Tensor, state: State, rule: Rule) -> None:
    """Move the running statistics toward one batch's, and count the pass."""
    _, mean, var, prior_mean, prior_var = stats[: PRIOR_VAR + 1]
    seen = stats[COUNT, 0] > 0
    finite = (mean.isfinite() & var.isfinite()).all()
    started = state.tracked > 0
    taken = seen & finite
    for running, batch in ((state.mean, mean), (state.var, var)):
        moved = torch.where(started, running + rule.momentum * (batch - running), batch)
        running.copy_(torch.where(taken, moved, running))
    state.tracked.add_(taken)

    std, prior_std = (var + rule.eps).sqrt(), (prior_var + rule.eps).sqrt()
    tid = torch.stack([mean - prior_mean, std - prior_std, prior_std]).norm(dim=1) / prior_std.norm()
    state.tid_sums.add_(torch.where(taken & started, tid, 0))

    due = seen & (state.counters[PASSES] + 1 >= rule.freeze_after) & (state.tracked > 0)
    state.counters.add_(torch.stack([seen, seen & ~finite, due & (state.counters[FROZEN] == 0)]))


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _weighted(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * weight.to(x.dtype)


def _on_real_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    # Select rather than multiply: padding may hold NaN.
    return x if mask is None else torch.where(mask.view(*x.shape[:-1], 1), x, 0)


def _centred(x: Tensor, mask: Tensor | None, stats: Tensor) -> Tensor:
    x = x.to(stats.dtype)
    if mask is not None:
        x = torch.where(mask.view(*x.shape[:-1], 1) | x.isfinite(), x, 0)
    return x - stats[MEAN]
