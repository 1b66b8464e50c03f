"""The CPU back end's four loops over rows. Each takes the rows from `start` to `stop`."""

from functools import partial
from typing import Any

import numba
import numpy as np

from tidnorm.kernels.contract import CONSTANT, GAIN, MEAN, OFFSET, SLOPE
from tidnorm.kernels.cpu_memory import FLAG, FLOAT, jit, narrow, pointer, widen

FORWARD_SUMS, FORWARD_MAP, BACKWARD_SUMS, BACKWARD_MAP = range(4)

# Rows summed in float32 before they join the float64 totals. A quarter of it is odd, so that the rows of a
# group fall in different cache sets.
_BLOCK = 260
_GROUP = 4  # Rows that the sums read at once: more loads in flight, and fewer of the accumulators.
_SLICE = 1 << 15  # The maps take slices of this many elements, last first: the sums left those in the cache.


@jit
def _is_real(mask: int, row: int) -> bool:
    return mask == 0 or pointer(mask, FLAG, row)[0] != 0


@jit
def _next_real(mask: int, row: int, stop: int) -> int:
    while row < stop and not _is_real(mask, row):
        row += 1
    return min(row, stop)


@jit
def _choose(condition: bool, chosen: Any, other: Any) -> Any:
    """A conditional whose operands are already loaded, so that it vectorises as a select."""
    return chosen if condition else other


@jit
def _finite_or_zero(value: Any) -> Any:
    return value if abs(value) < np.float32(np.inf) else FLOAT


@jit
def _weighted(stats: int, row: int, weight: int, width: int) -> Any:
    result, source, weights = (
        np.empty(width, np.float32),
        pointer(stats, FLOAT, row * width),
        pointer(weight, FLOAT, 0),
    )
    for c in range(width):
        result[c] = source[c] * weights[c] if weight else source[c]
    return result


@jit
def _forward_sums(
    kind: Any, x: int, x_stride: int, mask: int, sums: Any, start: int, stop: int, width: int
) -> None:
    centre, first, second = (
        np.zeros(width, np.float32),
        np.zeros(width, np.float32),
        np.zeros(width, np.float32),
    )
    mean, spread = np.zeros(width), np.zeros(width)
    count, index = 0, start
    while index < stop:
        # Deviations are taken from the mean so far, and the first blocks are short because it is rough.
        rows, limit = 0, min(_BLOCK, 8 * (count + 1))
        while index < stop and rows < limit:
            one = _next_real(mask, index, stop)
            two = _next_real(mask, one + 1, stop)
            three = _next_real(mask, two + 1, stop)
            four = _next_real(mask, three + 1, stop)
            index, group = four + 1, (one, two, three, four)
            if one == stop:
                break
            if count + rows == 0:
                for c in range(width):
                    centre[c] = widen(pointer(x, kind, one * x_stride)[c])
            for c in range(width):
                total, squares, middle = first[c], second[c], centre[c]
                for k in range(_GROUP):
                    row = pointer(x, kind, min(group[k], stop - 1) * x_stride)
                    deviation = _choose(group[k] < stop, widen(row[c]) - middle, FLOAT)
                    total += deviation
                    squares += deviation * deviation
                first[c], second[c] = total, squares
            rows += 1 + (two < stop) + (three < stop) + (four < stop)
        if rows:
            share, inverse = rows / (count + rows), 1 / rows
            for c in range(width):
                shift = first[c] * inverse
                step = centre[c] + shift - mean[c]
                spread[c] += second[c] - shift * first[c] + step * step * (count * share)
                mean[c] += step * share
                centre[c], first[c], second[c] = mean[c], FLOAT, FLOAT
            count += rows
    inverse = 1 / max(count, 1)
    for c in range(width):
        sums[c] = count
        sums[width + c] = mean[c]
        sums[2 * width + c] = 0.0 if spread[c] < 0 else spread[c] * inverse


@jit
def _forward_map(
    kind: Any, x: int, x_stride: int, mask: int, stats: int, weight: int, bias: int, out: int,
    start: int, stop: int, width: int,
) -> None:  # fmt: skip
    centre = pointer(stats, FLOAT, MEAN * width)
    scale, shift = _weighted(stats, GAIN, weight, width), _weighted(stats, OFFSET, weight, width)
    if bias:
        for c in range(width):
            shift[c] += pointer(bias, FLOAT, c)[0]
    rows = 1 + _SLICE // width
    for end in range(stop, start, -rows):
        for index in range(max(start, end - rows), end):
            row, y = pointer(x, kind, index * x_stride), pointer(out, kind, index * width)
            real = _is_real(mask, index)
            for c in range(width):
                value = widen(row[c]) if real else _finite_or_zero(widen(row[c]))
                y[c] = narrow((value - centre[c]) * scale[c] + shift[c], kind)


@jit
def _backward_sums(
    kind: Any, dy: int, dy_stride: int, x: int, x_stride: int, mask: int, stats: int, weight: int, sums: Any,
    start: int, stop: int, width: int,
) -> None:  # fmt: skip
    centre = pointer(stats, FLOAT, MEAN * width)
    block, totals = np.zeros(3 * width, np.float32), np.zeros(3 * width)
    plain, centred, energy = block[:width], block[width : 2 * width], block[2 * width :]
    for begin in range(start, stop, _BLOCK):
        # The rows of a group lie far apart: each is then a long stream, which the processor reads ahead.
        end = min(stop, begin + _BLOCK)
        apart = (end - begin + _GROUP - 1) // _GROUP
        for index in range(begin, begin + apart):
            real = 0
            for k in range(_GROUP):
                real |= (index + k * apart < end and _is_real(mask, index + k * apart)) << k
            for c in range(width):
                total, product, squares, middle = FLOAT, FLOAT, FLOAT, centre[c]
                for k in range(_GROUP):
                    row, is_real = min(index + k * apart, end - 1), real >> k & 1 == 1
                    grad = _choose(
                        index + k * apart < end, widen(pointer(dy, kind, row * dy_stride)[c]), FLOAT
                    )
                    value = widen(pointer(x, kind, row * x_stride)[c])
                    total += grad
                    product += grad * (_choose(is_real, value, _finite_or_zero(value)) - middle)
                    squares += _choose(is_real, grad * grad, FLOAT)
                plain[c] += total
                centred[c] += product
                energy[c] += squares
        for c in range(3 * width):
            totals[c] += block[c]
            block[c] = FLOAT
    if weight:
        for c in range(width):
            totals[2 * width + c] *= pointer(weight, FLOAT, c)[0] ** 2
    for c in range(3 * width):
        sums[c] = totals[c]


@jit
def _backward_map(
    kind: Any, dy: int, dy_stride: int, x: int, x_stride: int, mask: int, stats: int, weight: int, rule: int,
    out: int, start: int, stop: int, width: int,
) -> None:  # fmt: skip
    centre, scale = pointer(stats, FLOAT, MEAN * width), _weighted(stats, GAIN, weight, width)
    constant, slope = pointer(rule, FLOAT, CONSTANT * width), pointer(rule, FLOAT, SLOPE * width)
    rows = 1 + _SLICE // width
    for end in range(stop, start, -rows):
        for index in range(max(start, end - rows), end):
            row, grads = pointer(x, kind, index * x_stride), pointer(dy, kind, index * dy_stride)
            dx = pointer(out, kind, index * width)
            if _is_real(mask, index):
                for c in range(width):
                    through_statistics = constant[c] + slope[c] * (widen(row[c]) - centre[c])
                    dx[c] = narrow(scale[c] * widen(grads[c]) + through_statistics, kind)
            else:
                for c in range(width):
                    dx[c] = narrow(scale[c] * widen(grads[c]), kind)


@jit
def run_part(part: int, parts: int, kind: Any, job: tuple[int, ...]) -> None:
    """One of the four loops, on one part of the rows. `extra` is the bias forward and `grads` backward."""
    loop, rows, width, x, x_stride, dy, dy_stride, mask, stats, weight, extra, out = job
    start, stop = rows * part // parts, rows * (part + 1) // parts
    sums = pointer(out, FLOAT, 3 * width * part)
    if loop == FORWARD_SUMS:
        _forward_sums(kind, x, x_stride, mask, sums, start, stop, width)
    elif loop == FORWARD_MAP:
        _forward_map(kind, x, x_stride, mask, stats, weight, extra, out, start, stop, width)
    elif loop == BACKWARD_SUMS:
        _backward_sums(kind, dy, dy_stride, x, x_stride, mask, stats, weight, sums, start, stop, width)
    else:
        _backward_map(kind, dy, dy_stride, x, x_stride, mask, stats, weight, extra, out, start, stop, width)


@partial(jit, parallel=True)
def run_parts(parts: int, kind: Any, job: tuple[int, ...]) -> None:
    """All parts at once. One function serves the four loops: each parallel one takes seconds to compile."""
    for part in numba.prange(parts):
        run_part(np.int64(part), parts, kind, job)
