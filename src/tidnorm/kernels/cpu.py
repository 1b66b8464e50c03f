"""The CPU back end, for float32 and bfloat16. Numba compiles it on first use and caches the result."""

import threading
from functools import cache

import numba
import torch
from torch import Tensor

from tidnorm.kernels import cpu_rules
from tidnorm.kernels.contract import SLOPE, STATS_ROWS, Rule, State, row_stride
from tidnorm.kernels.cpu_memory import BFLOAT, FLOAT
from tidnorm.kernels.cpu_rows import (
    BACKWARD_MAP,
    BACKWARD_SUMS,
    FORWARD_MAP,
    FORWARD_SUMS,
    run_part,
    run_parts,
)

_PART_SIZE = 1 << 15  # Fewer elements than this do not repay waking a thread.
_parallel = threading.Lock()  # Numba's fallback thread pool aborts if two callers enter it.


def forward_sums(x: Tensor, mask: Tensor | None, counters: Tensor | None) -> Tensor:
    if counters is not None and cpu_rules.is_frozen(counters.data_ptr()):
        return _vectors(x, 1, 3).zero_()
    sums = _vectors(x, _parts(x), 3)
    _run(FORWARD_SUMS, x, None, mask, None, None, None, sums, sums.shape[0])
    return sums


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
    parts, _, width = sums.shape
    stats = _vectors(x, STATS_ROWS)
    cpu_rules.forward_rule(sums.data_ptr(), parts, width, _addresses(state), tuple(rule), stats.data_ptr())
    if out is not None:
        _run(FORWARD_MAP, x, None, mask, stats, _as_float(weight), _as_float(bias), out, _parts(x))
    return stats


def backward_sums(dy: Tensor, x: Tensor, mask: Tensor | None, stats: Tensor, weight: Tensor | None) -> Tensor:
    sums = _vectors(x, _parts(x), 3)
    _run(BACKWARD_SUMS, x, dy, mask, stats, _as_float(weight), None, sums, sums.shape[0])
    return sums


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
    parts, _, width = sums.shape
    weight, grads, numbers = _as_float(weight), _vectors(x, SLOPE + 1), tuple(rule)
    cpu_rules.backward_rule(
        sums.data_ptr(),
        parts,
        width,
        stats.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        0 if penalty_grad is None else penalty_grad.data_ptr(),
        numbers,
        grads.data_ptr(),
    )
    if out is not None:
        _run(BACKWARD_MAP, x, dy, mask, stats, weight, grads, out, _parts(x))
    if state is not None:
        cpu_rules.update(stats.data_ptr(), width, _addresses(state), numbers)
    return grads


def _vectors(x: Tensor, *counts: int) -> Tensor:
    return torch.empty(*counts, x.shape[-1], dtype=torch.float32, device="cpu")


def _as_float(vector: Tensor | None) -> Tensor | None:
    return vector if vector is None or vector.dtype == torch.float32 else vector.float()


def _addresses(state: State) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, state))


def _parts(x: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), x.numel() // _PART_SIZE))


def _run(
    loop: int,
    x: Tensor,
    dy: Tensor | None,
    mask: Tensor | None,
    stats: Tensor | None,
    weight: Tensor | None,
    extra: Tensor | None,
    out: Tensor,
    parts: int,
) -> None:
    width = x.shape[-1]
    kind = FLOAT if x.dtype == torch.float32 else BFLOAT
    job = (
        loop,
        x.numel() // width,
        width,
        x.data_ptr(),
        row_stride(x, width),
        0 if dy is None else dy.data_ptr(),
        width if dy is None else row_stride(dy, width),
        0 if mask is None else mask.data_ptr(),
        0 if stats is None else stats.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        0 if extra is None else extra.data_ptr(),
        out.data_ptr(),
    )
    if parts == 1:
        run_part(0, 1, kind, job)
        return
    # Under OpenMP, a team of torch's size reuses torch's threads.
    threads = min(torch.get_num_threads(), _thread_limit())
    with _parallel:
        before = numba.get_num_threads()
        if before == threads:
            run_parts(parts, kind, job)
            return
        numba.set_num_threads(threads)
        try:
            run_parts(parts, kind, job)
        finally:
            numba.set_num_threads(before)


@cache
def _thread_limit() -> int:
    """Start Numba's threads, and undo what that does to torch's setting."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return int(numba.config.NUMBA_NUM_THREADS)
