"""Moved to `tidnorm.wrappers`."""

from tidnorm.wrappers import unwrap

__all__ = ["unwrap"]
