"""The norms by short name."""

from typing import Any

from torch import nn

from tidnorm._core.errors import InputError
from tidnorm.layers.balanced import BalancedBatchNorm
from tidnorm.layers.base import Norm
from tidnorm.layers.batchnorm import MaskedBatchNorm
from tidnorm.layers.dyt import DynamicTanh
from tidnorm.layers.mabn import MovingAverageBatchNorm
from tidnorm.layers.powernorm import PowerNorm
from tidnorm.layers.regularized import RegularizedBatchNorm
from tidnorm.layers.renorm import BatchRenorm

NORMS: dict[str, type[Norm]] = {
    "bn": MaskedBatchNorm,
    "rbn": RegularizedBatchNorm,
    "balanced": BalancedBatchNorm,
    "brn": BatchRenorm,
    "powernorm": PowerNorm,
    "mabn": MovingAverageBatchNorm,
    "dyt": DynamicTanh,
}
_STOCK: dict[str, type[nn.Module]] = {"ln": nn.LayerNorm, "rms": nn.RMSNorm}
NORM_NAMES = (*_STOCK, *NORMS)


def make_norm(name: str, num_features: int, **options: Any) -> nn.Module:
    """Build a norm from its short name. `ln` and `rms` are torch's own, and take no mask."""
    kind: Any = NORMS.get(name) or _STOCK.get(name)
    if kind is None:
        raise InputError(f"There is no norm {name!r}. Choose from {', '.join(NORM_NAMES)}.")
    try:
        return kind(num_features, **options)
    except TypeError as error:
        raise InputError(f"The options {options} do not fit the norm {name!r}: {error}.") from error
