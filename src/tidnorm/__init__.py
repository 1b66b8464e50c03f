"""Transformers with batch normalization that folds away at inference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tidnorm.diagnostics.diagnose import diagnose
    from tidnorm.diagnostics.diagnosis import Diagnosis
    from tidnorm.diagnostics.monitor import Monitor
    from tidnorm.errors import InputError, MaskError, TidnormError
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
    from tidnorm.surgery.conversion import describe
    from tidnorm.surgery.convert import convert, set_mask
    from tidnorm.surgery.distill import distill, distill_report
    from tidnorm.surgery.export import export_onnx
    from tidnorm.surgery.fold import fold, fold_report
    from tidnorm.surgery.storage import save

__version__ = "0.1.0"

__all__ = [
    "BalancedBatchNorm",
    "BatchRenorm",
    "Diagnosis",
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
_MODULES = {
    "Diagnosis": "diagnostics.diagnosis",
    "InputError": "errors",
    "MaskError": "errors",
    "Monitor": "diagnostics.monitor",
    "TidnormError": "errors",
    "convert": "surgery.convert",
    "describe": "surgery.conversion",
    "diagnose": "diagnostics.diagnose",
    "distill": "surgery.distill",
    "distill_report": "surgery.distill",
    "export_onnx": "surgery.export",
    "fold": "surgery.fold",
    "fold_report": "surgery.fold",
    "load": "loading",
    "save": "surgery.storage",
    "set_mask": "surgery.convert",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tidnorm' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"tidnorm.{_MODULES.get(name, 'layers')}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
