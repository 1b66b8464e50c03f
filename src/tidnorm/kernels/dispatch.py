"""Choosing a back end, and running its primitives in order."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tidnorm.kernels import distributed, reference
from tidnorm.kernels.contract import CONSTANT, Backend, Moments, Rule, State

_REFERENCE = cast(Backend, reference)
_PLAIN = (Tensor, torch.nn.Parameter)  # The fused kernels need an address, which other subclasses may lack.
_CPU_DTYPES = (torch.float32, torch.bfloat16)
_GPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@cache
def _load(name: str, library: str) -> Backend:
    return cast(Backend, import_module(f"tidnorm.kernels.{name}")) if find_spec(library) else _REFERENCE


def backend_for(x: Tensor, state: State | None = None, *vectors: Tensor | None) -> Backend:
    """The fastest back end that is right for this input."""
    if type(x) not in _PLAIN or not x.numel() or (state is not None and state.mean.dtype != torch.float32):
        return _REFERENCE
    for vector in vectors:
        if vector is not None and not (type(vector) in _PLAIN and vector.is_contiguous()):
            return _REFERENCE
    if x.is_cpu and x.dtype in _CPU_DTYPES:
        return _load("cpu", "numba")
    if x.is_cuda and x.dtype in _GPU_DTYPES and torch.version.hip is None:
        return _load("gpu", "triton")
    return _REFERENCE


def _with_dense_rows(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return x
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def moments(x: Tensor, mask: Tensor | None = None) -> Moments:
    """The moments of the real rows of `x`, shaped (..., C), in at least float32 and without gradient."""
    if mask is not None:
        mask = mask.to(x.device, torch.bool).expand(x.shape[:-1]).contiguous()
    count, mean, var = reference.merge(backend_for(x).forward_sums(_with_dense_rows(x.detach()), mask, None))
    return Moments(count[0], mean, var)


def forward(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    state: State,
    rule: Rule,
    group: ProcessGroup | None,
    out: Tensor | None,
) -> Tensor:
    """Write the output to `out`, and return `stats`."""
    backend = backend_for(x, state, weight, bias)
    x = _with_dense_rows(x)
    sums = backend.forward_sums(x, mask, state.counters)
    if group is not None:
        sums = distributed.pool_moments(sums, group)
    return backend.forward_map(x, mask, sums, weight, bias, state, rule, out)


def backward(
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    stats: Tensor,
    weight: Tensor | None,
    penalty_grad: Tensor | None,
    state: State | None,
    rule: Rule,
    group: ProcessGroup | None,
    out: Tensor | None,
) -> Tensor:
    """Write the input's gradient to `out`, update `state` if given, and return `grads`."""
    backend = backend_for(x, state, weight) if type(dy) in _PLAIN else _REFERENCE
    dy, x = _with_dense_rows(dy), _with_dense_rows(x)
    sums = backend.backward_sums(dy, x, mask, stats, weight)
    if group is None:
        return backend.backward_map(dy, x, mask, sums, stats, weight, penalty_grad, state, rule, out)
    totals = sums.sum(0)
    sums, penalty_grad = distributed.pool_gradients(totals, penalty_grad, group)
    grads = backend.backward_map(dy, x, mask, sums, stats, weight, penalty_grad, state, rule, out)
    # The parameters' gradients stay local: DDP and FSDP reduce them.
    grads[:CONSTANT] = reference.parameter_grads(totals, stats)
    return grads
