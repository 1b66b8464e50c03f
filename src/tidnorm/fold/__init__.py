"""Remove batch norms from a trained model by rewriting the weights around them."""

from tidnorm.fold.folding import DEFAULT_MAX_SCALE, fold
from tidnorm.fold.record import FoldReport, fold_report

__all__ = ["DEFAULT_MAX_SCALE", "FoldReport", "fold", "fold_report"]
