"""Swap a model's norms for batch norms that follow its padding."""

from tidnorm.convert.converting import convert, set_mask
from tidnorm.convert.summary import describe

__all__ = ["convert", "describe", "set_mask"]
