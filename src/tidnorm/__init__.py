"""Transformers with batch normalization that folds away at inference."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tidnorm._core.errors import InputError, MaskError, TidnormError
    from tidnorm.convert import convert, describe, set_mask
    from tidnorm.diagnose import Diagnosis, Monitor, diagnose
    from tidnorm.distill import DistillError, distill, distill_report
    from tidnorm.export import export_onnx
    from tidnorm.fold import fold, fold_report
    from tidnorm.layers import (
        BalancedBatchNorm,
        BatchRenorm,
        DynamicTanh,
        MaskedBatchNorm,
        MovingAverageBatchNorm,
        PowerNorm,
        RegularizedBatchNorm,
        freeze,
        penalty,
        recalibrate,
    )
    from tidnorm.loading import load
    from tidnorm.storage import save

__version__ = "0.1.0"

__all__ = [
    "BalancedBatchNorm",
    "BatchRenorm",
    "Diagnosis",
    "DistillError",
    "DynamicTanh",
    "InputError",
    "MaskError",
    "MaskedBatchNorm",
    "Monitor",
    "MovingAverageBatchNorm",
    "PowerNorm",
    "RegularizedBatchNorm",
    "TidnormError",
    "convert",
    "describe",
    "diagnose",
    "distill",
    "distill_report",
    "export_onnx",
    "fold",
    "fold_report",
    "freeze",
    "load",
    "penalty",
    "recalibrate",
    "save",
    "set_mask",
]

# Names resolve on first use, so that `tidnorm --help` does not wait for torch. The rest are in `layers`.
_HOMES = {
    "_core.errors": ("InputError", "MaskError", "TidnormError"),
    "convert": ("convert", "describe", "set_mask"),
    "diagnose": ("Diagnosis", "Monitor", "diagnose"),
    "distill": ("DistillError", "distill", "distill_report"),
    "export": ("export_onnx",),
    "fold": ("fold", "fold_report"),
    "loading": ("load",),
    "storage": ("save",),
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'tidnorm' has no attribute {name!r}")
        home = next((module for module, names in _HOMES.items() if name in names), "layers")
        value = globals()[name] = getattr(import_module(f"tidnorm.{home}"), name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package `fold` would otherwise put it in the place of the function `fold`.
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Package
