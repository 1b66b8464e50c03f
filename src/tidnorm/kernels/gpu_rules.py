"""The GPU back end's rules on vectors of length C, in Triton. `reference` states them in PyTorch."""

import triton
import triton.language as tl

from tidnorm.kernels import contract

# A kernel may read only those globals that are marked constant.
COUNT, MEAN, VAR, PRIOR_MEAN, PRIOR_VAR, GAIN, OFFSET, DRIFT, PENALTY = map(
    tl.constexpr, range(contract.STATS_ROWS)
)
WEIGHT_GRAD, BIAS_GRAD, CONSTANT, SLOPE = map(tl.constexpr, range(contract.SLOPE + 1))
PASSES, SKIPPED, FROZEN = map(tl.constexpr, range(contract.FROZEN + 1))
MAX_RATIO, MAX_OFFSET = tl.constexpr(contract.MAX_RATIO), tl.constexpr(contract.MAX_OFFSET)
SHRINK_CAP, PULL_CAP = tl.constexpr(contract.SHRINK_CAP), tl.constexpr(contract.PULL_CAP)
SPAN = tl.constexpr(1024)  # Channels at a time, where one program goes through them all.


@triton.jit
def load_or(vector: tl.tensor, columns: tl.tensor, default: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if vector is None:
        values = tl.full(columns.shape, default, tl.float32)
    else:
        values = tl.load(vector + columns, columns < WIDTH, other=default).to(tl.float32)
    return values


@triton.jit
def _load_parts(
    sums: tl.tensor, row: tl.constexpr, parts: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    part = tl.arange(0, PARTS)[:, None]
    inside = (part < parts) & (columns < WIDTH)[None, :]
    return tl.load(sums + (part * 3 + row) * WIDTH + columns[None, :], inside, other=0.0)


@triton.jit
def _load_moments(stats: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    mean, var = (
        load_or(stats + MEAN * WIDTH, columns, 0.0, WIDTH),
        load_or(stats + VAR * WIDTH, columns, 1.0, WIDTH),
    )
    prior_mean = load_or(stats + PRIOR_MEAN * WIDTH, columns, 0.0, WIDTH)
    return mean, var, prior_mean, load_or(stats + PRIOR_VAR * WIDTH, columns, 1.0, WIDTH)


@triton.jit
def _clip(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def forward_rule(
    sums: tl.tensor, parts: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor, tracked: tl.tensor,
    counters: tl.tensor, stats: tl.tensor, columns: tl.tensor, eps: tl.float32, mean_weight: tl.float32,
    std_weight: tl.float32, var_weight: tl.float32, renorm_after: tl.float32, WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    part = tl.arange(0, PARTS)
    counts = tl.load(sums + part * (3 * WIDTH), part < parts, other=0.0)
    means, variances = (
        _load_parts(sums, 1, parts, columns, WIDTH, PARTS),
        _load_parts(sums, 2, parts, columns, WIDTH, PARTS),
    )
    prior_mean, prior_var = (
        load_or(running_mean, columns, 0.0, WIDTH),
        load_or(running_var, columns, 1.0, WIDTH),
    )
    started, passes = tl.load(tracked) > 0, tl.load(counters + PASSES)

    count = tl.sum(counts)
    shares = tl.div_rn(counts, tl.maximum(count, 1.0))[:, None]
    rough = tl.sum(shares * means, 0)
    steps = means - rough[None, :]
    rest = tl.sum(shares * steps, 0)
    var = tl.sum(shares * (variances + steps * steps), 0) - rest * rest
    count = tl.where(count >= 2, count, 0.0)
    mean = tl.where(count > 0, rough + rest, prior_mean)
    var = tl.where(count > 0, tl.where(var < 0, 0.0, var), prior_var)
    prior_mean, prior_var = tl.where(started, prior_mean, mean), tl.where(started, prior_var, var)
    std, prior_std = tl.sqrt_rn(var + eps), tl.sqrt_rn(prior_var + eps)

    ramp = ((passes + 1).to(tl.float32) - renorm_after) / tl.maximum(renorm_after, 1e-9)
    max_ratio = 1 + _clip(ramp / 7, 0.0, 1.0) * (MAX_RATIO - 1)
    max_offset = _clip(ramp / 4, 0.0, 1.0) * MAX_OFFSET
    gain = tl.div_rn(_clip(tl.div_rn(std, prior_std), 1 / max_ratio, max_ratio), std)
    offset = _clip(tl.div_rn(mean - prior_mean, prior_std), -max_offset, max_offset)

    if tl.program_id(1) == 0:
        mean_gap, std_gap = (mean - prior_mean) * (mean - prior_mean), (std - prior_std) * (std - prior_std)
        penalty = mean_weight * mean_gap + std_weight * std_gap + var_weight * tl.abs(var - prior_var)
        own, inside = stats + columns, columns < WIDTH
        tl.store(own + COUNT * WIDTH, count, inside)
        tl.store(own + MEAN * WIDTH, mean, inside)
        tl.store(own + VAR * WIDTH, var, inside)
        tl.store(own + PRIOR_MEAN * WIDTH, prior_mean, inside)
        tl.store(own + PRIOR_VAR * WIDTH, prior_var, inside)
        tl.store(own + GAIN * WIDTH, gain, inside)
        tl.store(own + OFFSET * WIDTH, offset, inside)
        tl.store(own + DRIFT * WIDTH, (mean_gap + std_gap) / (prior_var + eps), inside)
        tl.store(own + PENALTY * WIDTH, penalty, inside)
    return mean, gain, offset


@triton.jit
def backward_rule(
    sums: tl.tensor, parts: tl.tensor, stats: tl.tensor, weight: tl.tensor, penalty_grad: tl.tensor,
    grads: tl.tensor, columns: tl.tensor, eps: tl.float32, strength: tl.float32, mean_weight: tl.float32,
    std_weight: tl.float32, var_weight: tl.float32, WIDTH: tl.constexpr, PARTS: tl.constexpr,
    ENERGY_STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """ENERGY_STEP is the distance between the columns that hold the gradient's energy, or 0 for none."""
    plain, centred = (
        _load_parts(sums, 0, parts, columns, WIDTH, PARTS),
        _load_parts(sums, 1, parts, columns, WIDTH, PARTS),
    )
    mean, var, prior_mean, prior_var = _load_moments(stats, columns, WIDTH)
    gain, offset = (
        load_or(stats + GAIN * WIDTH, columns, 0.0, WIDTH),
        load_or(stats + OFFSET * WIDTH, columns, 0.0, WIDTH),
    )
    scale, count = gain * load_or(weight, columns, 1.0, WIDTH), tl.load(stats + COUNT * WIDTH)
    if ENERGY_STEP:
        own_drift = load_or(stats + DRIFT * WIDTH, columns, 0.0, WIDTH)
        drifts, energies = tl.zeros((SPAN,), tl.float32), tl.zeros((PARTS, 16), tl.float32)
        for start in tl.static_range(0, WIDTH, SPAN):
            drifts += load_or(stats + DRIFT * WIDTH, start + tl.arange(0, SPAN), 0.0, WIDTH)
        for start in tl.static_range(0, WIDTH, 16 * ENERGY_STEP):
            energies += _load_parts(sums, 2, parts, start + tl.arange(0, 16) * ENERGY_STEP, WIDTH, PARTS)

    plain, centred = tl.sum(plain, 0), tl.sum(centred, 0)
    std, prior_std = tl.sqrt_rn(var + eps), tl.sqrt_rn(prior_var + eps)
    share = 1 / tl.maximum(count, 1.0)
    constant = -scale * plain * share
    slope = -scale * centred * share / (var + eps)
    if ENERGY_STEP:
        pull = tl.minimum(strength, tl.rsqrt(tl.sum(drifts) / WIDTH) * PULL_CAP)
        pull *= tl.sqrt_rn(tl.sum(energies) / WIDTH * share)
        constant += pull * (mean - prior_mean) / (prior_var + eps)
        slope += (
            pull * ((std - prior_std) / prior_std - tl.minimum(own_drift, SHRINK_CAP)) / (prior_std * std)
        )
    if penalty_grad is not None:
        push = 2 * tl.load(penalty_grad) * share
        sign = (var > prior_var).to(tl.float32) - (var < prior_var).to(tl.float32)
        constant += push * mean_weight * (mean - prior_mean)
        slope += push * (std_weight * (std - prior_std) / std + var_weight * sign)
    constant, slope = tl.where(count > 0, constant, 0.0), tl.where(count > 0, slope, 0.0)

    if tl.program_id(1) == 0:
        own, inside = grads + columns, columns < WIDTH
        tl.store(own + WEIGHT_GRAD * WIDTH, gain * centred + offset * plain, inside)
        tl.store(own + BIAS_GRAD * WIDTH, plain, inside)
        tl.store(own + CONSTANT * WIDTH, constant, inside)
        tl.store(own + SLOPE * WIDTH, slope, inside)
    return mean, scale, constant, slope


@triton.jit
def update(
    stats: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor, tracked: tl.tensor,
    counters: tl.tensor, tid_sums: tl.tensor, eps: tl.float32, momentum: tl.float32, freeze_after: tl.float32,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    count, batches, passes = tl.load(stats + COUNT * WIDTH), tl.load(tracked), tl.load(counters + PASSES) + 1
    skipped = tl.load(counters + SKIPPED)
    sum_mean_tid, sum_var_tid, measured = tl.load(tid_sums), tl.load(tid_sums + 1), tl.load(tid_sums + 2)
    mean_gaps, std_gaps, sizes = (
        tl.zeros((SPAN,), tl.float32),
        tl.zeros((SPAN,), tl.float32),
        tl.zeros((SPAN,), tl.float32),
    )
    for start in range(0, WIDTH, SPAN):
        columns = start + tl.arange(0, SPAN)
        mean, var, prior_mean, prior_var = _load_moments(stats, columns, WIDTH)
        std_gap = tl.sqrt(var + eps) - tl.sqrt(prior_var + eps)
        mean_gaps += (mean - prior_mean) * (mean - prior_mean)
        std_gaps += std_gap * std_gap
        sizes += tl.where(columns < WIDTH, prior_var + eps, 0.0)
    mean_gap, spread_gap, size = tl.sum(mean_gaps), tl.sum(std_gaps), tl.sum(sizes)
    finite = mean_gap + spread_gap < float("inf")
    taken = finite & (count > 0)
    # Every thread has read the counters above, and one will now write them.
    tl.debug_barrier()
    if taken:
        for start in range(0, WIDTH, SPAN):
            columns = start + tl.arange(0, SPAN)
            mean, var, _, _ = _load_moments(stats, columns, WIDTH)
            old_mean, old_var = (
                load_or(running_mean, columns, 0.0, WIDTH),
                load_or(running_var, columns, 1.0, WIDTH),
            )
            tl.store(
                running_mean + columns,
                tl.where(batches > 0, old_mean + momentum * (mean - old_mean), mean),
                columns < WIDTH,
            )
            tl.store(
                running_var + columns,
                tl.where(batches > 0, old_var + momentum * (var - old_var), var),
                columns < WIDTH,
            )
        tl.store(tracked, batches + 1)
        if batches > 0:
            tl.store(tid_sums, sum_mean_tid + tl.sqrt(mean_gap / size))
            tl.store(tid_sums + 1, sum_var_tid + tl.sqrt(spread_gap / size))
            tl.store(tid_sums + 2, measured + 1)
    if count > 0:
        tl.store(counters + PASSES, passes)
        tl.store(counters + SKIPPED, skipped + tl.where(finite, 0, 1))
        if (passes.to(tl.float32) >= freeze_after) & (taken | (batches > 0)):
            tl.store(counters + FROZEN, 1)
