"""Run a model repeatably on an example, and measure how far two runs differ."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tidnorm.batches import Batch, arguments, device_of
from tidnorm.surgery.fold.trace import reachable_tensors

_TOLERANCE = 1e-4
_MASKED_SCORE = 1e4


def fresh_arguments(model: nn.Module, example: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The example on the model's device, copied because a model may write into its input."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), arguments(example, device_of(model)))


@contextmanager
def repeatable(model: nn.Module) -> Iterator[None]:
    """Full precision, no gradients, and the same random numbers each time."""
    device = device_of(model) or torch.device("cpu")
    on_gpu = device.type == "cuda"
    # TF32 rounds at 1e-3, which would hide a fault or pass for one.
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul, cudnn.conv] if on_gpu else []
    precisions = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device] if on_gpu else []),
        ):
            yield
    finally:
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


def run(model: nn.Module, example: Batch) -> list[Tensor]:
    """Every tensor in the model's output."""
    args, kwargs = fresh_arguments(model, example)
    with repeatable(model):
        return list(reachable_tensors(model(*args, **kwargs)))


def tolerance(dtype: torch.dtype) -> float:
    return max(_TOLERANCE, 8 * torch.finfo(dtype).eps)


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
