"""The norms, one file each, and the operations on a model's statistics."""

from tidnorm.layers.balanced import BalancedBatchNorm
from tidnorm.layers.base import Norm
from tidnorm.layers.batchnorm import BatchNorm, MaskedBatchNorm
from tidnorm.layers.dyt import DynamicTanh
from tidnorm.layers.mabn import MovingAverageBatchNorm
from tidnorm.layers.powernorm import PowerNorm
from tidnorm.layers.registry import NORM_NAMES, NORMS, make_norm
from tidnorm.layers.regularized import RegularizedBatchNorm, penalty
from tidnorm.layers.renorm import BatchRenorm
from tidnorm.layers.statistics import align_clocks, batch_statistics, freeze, recalibrate

__all__ = [
    "NORMS",
    "NORM_NAMES",
    "BalancedBatchNorm",
    "BatchNorm",
    "BatchRenorm",
    "DynamicTanh",
    "MaskedBatchNorm",
    "MovingAverageBatchNorm",
    "Norm",
    "PowerNorm",
    "RegularizedBatchNorm",
    "align_clocks",
    "batch_statistics",
    "freeze",
    "make_norm",
    "penalty",
    "recalibrate",
]
