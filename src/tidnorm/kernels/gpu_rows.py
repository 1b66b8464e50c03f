"""The GPU back end's four Triton kernels.

A program owns one block of columns, and takes every `num_programs(1)`-th tile of rows, so that padding
spreads evenly. Each writes its own partial sums, and each program of the next kernel adds them all up in
the same order: there are no atomics, and results repeat bit for bit. The maps go through the tiles from
last to first, because the sums left the last ones in the cache.
"""

import triton
import triton.language as tl

from tidnorm.kernels.gpu_rules import FROZEN, MEAN, backward_rule, forward_rule, load_or, update

# Counts and strides vary with the batch, and must not each get a compiled kernel. A stride arrives
# divided by STEP, so that the compiler still knows the rows' alignment.
_VARYING = ["rows", "parts", "x_stride", "dy_stride"]
_UNALIGNED = [
    "mask",
    "weight",
    "bias",
    "penalty_grad",
    "running_mean",
    "running_var",
    "tracked",
    "counters",
    "tid_sums",
]
_kernel = triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_UNALIGNED)


@triton.jit
def _tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tile * ROWS + tl.arange(0, ROWS).to(tl.int64)


@triton.jit
def _real_rows(mask: tl.tensor, index: tl.tensor, rows: tl.tensor) -> tl.tensor:
    real = (index >= 0) & (index < rows)
    if mask is not None:
        real = tl.load(mask + index, real, other=0) != 0
    return real


@triton.jit
def _load_tile(
    base: tl.tensor, index: tl.tensor, stride: tl.tensor, columns: tl.tensor, wanted: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    inside = wanted[:, None] & (columns < WIDTH)[None, :]
    return tl.load(base + index[:, None] * stride + columns[None, :], inside, other=0.0).to(tl.float32)


@triton.jit
def _store_tile(
    base: tl.tensor, tile: tl.tensor, index: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    inside = (index < rows)[:, None] & (columns < WIDTH)[None, :]
    tl.store(base + index[:, None] * WIDTH + columns[None, :], tile, inside)


@triton.jit
def _store_sums(
    sums: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    own = sums + tl.program_id(1) * (3 * WIDTH) + columns
    tl.store(own, first, columns < WIDTH)
    tl.store(own + WIDTH, second, columns < WIDTH)
    tl.store(own + 2 * WIDTH, third, columns < WIDTH)


@triton.jit
def _finite_padding(tile: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(real[:, None] | (tl.abs(tile) < float("inf")), tile, 0.0)


@_kernel
def forward_sums(
    x: tl.tensor, mask: tl.tensor, counters: tl.tensor, sums: tl.tensor, rows: tl.int64, x_stride: tl.int64,
    WIDTH: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tiles = tl.cdiv(rows, ROWS)
    next_real = _real_rows(mask, _tile_rows(tl.program_id(1), ROWS), rows)
    if counters is not None:
        tiles = tl.where(tl.load(counters + FROZEN) != 0, 0, tiles)
    # Welford's update, one per place in the tile: accurate whatever the mean, with no guess at it.
    counts = tl.zeros((ROWS,), tl.float32)
    means = tl.zeros((ROWS, COLUMNS), tl.float32)
    spreads = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        real = next_real
        values = _load_tile(x, _tile_rows(tile, ROWS), x_stride * STEP, columns, real, WIDTH)
        next_real = _real_rows(mask, _tile_rows(tile + tl.num_programs(1), ROWS), rows)
        counts += real.to(tl.float32)
        steps = tl.where(real[:, None], values - means, 0.0)
        means += steps * (1 / tl.maximum(counts, 1))[:, None]
        spreads += steps * (values - means)
    count = tl.sum(counts)
    shares = counts[:, None] / tl.maximum(count, 1)
    rough = tl.sum(shares * means, 0)
    steps = means - rough[None, :]
    rest = tl.sum(shares * steps, 0)
    var = tl.sum(spreads / tl.maximum(count, 1) + shares * steps * steps, 0) - rest * rest
    _store_sums(sums, count, rough + rest, tl.where(var < 0, 0.0, var), columns, WIDTH)


@_kernel
def forward_map(
    x: tl.tensor, mask: tl.tensor, sums: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    running_mean: tl.tensor, running_var: tl.tensor, tracked: tl.tensor, counters: tl.tensor,
    stats: tl.tensor, out: tl.tensor, rows: tl.int64, x_stride: tl.int64, parts: tl.int32, eps: tl.float32,
    mean_weight: tl.float32, std_weight: tl.float32, var_weight: tl.float32, renorm_after: tl.float32,
    WIDTH: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STAGES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mean, gain, offset = forward_rule(
        sums, parts, running_mean, running_var, tracked, counters, stats, columns,
        eps, mean_weight, std_weight, var_weight, renorm_after, WIDTH, PARTS,
    )  # fmt: skip
    if out is not None:
        weights = load_or(weight, columns, 1.0, WIDTH)
        scale, shift = weights * gain, weights * offset + load_or(bias, columns, 0.0, WIDTH)
        tiles = tl.cdiv(rows, ROWS)
        for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
            index = _tile_rows(tiles - 1 - tile, ROWS)
            values = _load_tile(x, index, x_stride * STEP, columns, index < rows, WIDTH)
            if mask is not None:
                values = _finite_padding(values, _real_rows(mask, index, rows))
            y = (values - mean[None, :]) * scale[None, :] + shift[None, :]
            _store_tile(out, y, index, rows, columns, WIDTH)


@_kernel
def backward_sums(
    dy: tl.tensor, x: tl.tensor, mask: tl.tensor, stats: tl.tensor, weight: tl.tensor, sums: tl.tensor,
    rows: tl.int64, dy_stride: tl.int64, x_stride: tl.int64, WIDTH: tl.constexpr, STEP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mean = load_or(stats + MEAN * WIDTH, columns, 0.0, WIDTH)
    weights = load_or(weight, columns, 1.0, WIDTH)
    plain = tl.zeros((ROWS, COLUMNS), tl.float32)
    centred = tl.zeros((ROWS, COLUMNS), tl.float32)
    energy = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in tl.range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1), num_stages=STAGES):
        index = _tile_rows(tile, ROWS)
        grads = _load_tile(dy, index, dy_stride * STEP, columns, index < rows, WIDTH)
        values = _load_tile(x, index, x_stride * STEP, columns, index < rows, WIDTH)
        real = _real_rows(mask, index, rows)
        plain += grads
        centred += grads * (_finite_padding(values, real) - mean[None, :])
        energy += tl.where(real[:, None], grads * grads, 0.0)
    # The block's whole energy goes in its first column, so that the next kernel reads few numbers.
    total = tl.sum(tl.sum(energy, 0) * weights * weights)
    _store_sums(
        sums,
        tl.sum(plain, 0),
        tl.sum(centred, 0),
        tl.where(columns % COLUMNS == 0, total, 0.0),
        columns,
        WIDTH,
    )


@_kernel
def backward_map(
    dy: tl.tensor, x: tl.tensor, mask: tl.tensor, sums: tl.tensor, stats: tl.tensor, weight: tl.tensor,
    penalty_grad: tl.tensor, running_mean: tl.tensor, running_var: tl.tensor, tracked: tl.tensor,
    counters: tl.tensor, tid_sums: tl.tensor, grads: tl.tensor, out: tl.tensor, rows: tl.int64,
    dy_stride: tl.int64, x_stride: tl.int64, parts: tl.int32, eps: tl.float32, momentum: tl.float32,
    strength: tl.float32, mean_weight: tl.float32, std_weight: tl.float32, var_weight: tl.float32,
    freeze_after: tl.float32, WIDTH: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr, PARTS: tl.constexpr, ENERGY_STEP: tl.constexpr,
) -> None:  # fmt: skip
    # The last row of programs is there for the buffers alone, so that no tile waits for their update.
    workers = tl.num_programs(1) - 1
    if tl.program_id(1) == workers:
        if running_mean is not None:  # noqa: SIM102 (decided at compile time, unlike the next)
            if tl.program_id(0) == 0:
                update(
                    stats,
                    running_mean,
                    running_var,
                    tracked,
                    counters,
                    tid_sums,
                    eps,
                    momentum,
                    freeze_after,
                    WIDTH,
                )
    else:
        columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        mean, scale, constant, slope = backward_rule(
            sums, parts, stats, weight, penalty_grad, grads, columns,
            eps, strength, mean_weight, std_weight, var_weight, WIDTH, PARTS, ENERGY_STEP,
        )  # fmt: skip
        if out is not None:
            tiles = tl.cdiv(rows, ROWS)
            next_real = _real_rows(mask, _tile_rows(tiles - 1 - tl.program_id(1), ROWS), rows)
            for tile in tl.range(tl.program_id(1), tiles, workers, num_stages=STAGES):
                index, real = _tile_rows(tiles - 1 - tile, ROWS), next_real
                upstream = _load_tile(dy, index, dy_stride * STEP, columns, index < rows, WIDTH)
                values = _load_tile(x, index, x_stride * STEP, columns, real, WIDTH)
                next_real = _real_rows(mask, index - workers * ROWS, rows)
                through_statistics = constant[None, :] + slope[None, :] * (values - mean[None, :])
                dx = upstream * scale[None, :] + tl.where(real[:, None], through_statistics, 0.0)
                _store_tile(out, dx, index, rows, columns, WIDTH)
