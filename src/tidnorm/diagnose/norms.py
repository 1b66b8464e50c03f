"""One view of every kind of norm that the diagnosis can look at."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from tidnorm._core.internals import StockBatchNorm
from tidnorm._core.tensors import widened
from tidnorm.diagnose.statistics import Statistics
from tidnorm.layers import BatchNorm, DynamicTanh
from tidnorm.layers.quadratic import QuadraticNorm
from tidnorm.layers.recognise import recognise


@dataclass(frozen=True, eq=False)
class NormLayer:
    """A norm and its place in the model."""

    name: str
    module: Any
    live: bool  # It works differently in training and in eval mode.

    @property
    def label(self) -> str:
        """For use in a sentence. The norm has no name if it is the whole model."""
        return f"layer {self.name}" if self.name else "the layer"

    @property
    def stock(self) -> bool:
        return isinstance(self.module, StockBatchNorm)

    @property
    def has_tid(self) -> bool:
        """PowerNorm and MABN keep no mean, so they have a gap but no TID."""
        return self.live and isinstance(self.module, BatchNorm | StockBatchNorm)

    @property
    def running(self) -> Statistics:
        return Statistics(widened(self.module.running_mean), widened(self.module.running_var))


def tracks_statistics(module: nn.Module) -> bool:
    """Whether the module is a norm that trains on batch statistics and keeps running ones."""
    if isinstance(module, StockBatchNorm):
        return module.running_mean is not None
    return isinstance(module, BatchNorm | QuadraticNorm)


def batch_norms(model: nn.Module) -> list[NormLayer]:
    return [
        NormLayer(name, module, live=not (isinstance(module, BatchNorm) and module.frozen))
        for name, module in model.named_modules()
        if tracks_statistics(module)
    ]


def token_norms(model: nn.Module) -> list[NormLayer]:
    """LayerNorm, RMSNorm and their like. They have no gap, but their inputs have a conditioning."""
    return [
        NormLayer(name, module, live=False)
        for name, module in model.named_modules()
        if not tracks_statistics(module) and (isinstance(module, DynamicTanh) or recognise(module))
    ]
