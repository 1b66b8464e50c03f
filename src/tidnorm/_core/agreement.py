"""Whether two models compute the same function, up to rounding."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch, call
from tidnorm._core.isolation import isolated
from tidnorm._core.models import device_of, dtype_of
from tidnorm._core.tensors import tensors_in

_TOLERANCE = 1e-4
_MASKED_SCORE = 1e4


@contextmanager
def exactly(model: nn.Module) -> Iterator[None]:
    """Isolated, and in the model's own precision."""
    device = device_of(model)
    with isolated(model) as stack, torch.autocast(device.type, enabled=False):
        cudnn: Any = torch.backends.cudnn
        for backend in (torch.backends.cuda.matmul, cudnn.conv) if device.type == "cuda" else ():
            # TF32 rounds at 1e-3, which would hide a fault or pass for one.
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def all_outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
    with exactly(model):
        return tensors_in(call(model, batch))


def tolerance(model: nn.Module) -> float:
    return max(_TOLERANCE, 8 * torch.finfo(dtype_of(model)).eps)


def distance(expected: list[Tensor], actual: list[Tensor]) -> float:
    """The largest relative L2 distance between corresponding tensors."""
    if [tensor.shape for tensor in expected] != [tensor.shape for tensor in actual]:
        return math.inf
    return max(map(_distance, expected, actual), default=0.0)


def _distance(expected: Tensor, actual: Tensor) -> float:
    expected, actual = expected.cpu(), actual.cpu()
    if not expected.is_floating_point():
        return 0.0 if torch.equal(expected, actual) else math.inf
    # Scores masked with -1e9 would swamp the rest, and rows of NaN in the original are no one's result.
    counted = ~(expected.isnan() | ((expected == actual) & (expected.abs() >= _MASKED_SCORE)))
    expected, actual = expected[counted].double(), actual[counted].double()
    if not (error := (expected - actual).norm()):
        return 0.0
    return float((error / expected.norm()).nan_to_num(nan=math.inf, posinf=math.inf))
