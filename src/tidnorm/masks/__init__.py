"""The one reading of padding: from a stated convention or from the user, and never from a guess.

A `Router` notes the `calls` around each norm. `conventions` reads the masks among their arguments, `matching`
picks the one for the norm's tokens, and `layouts` lays it over them. Values and gradients are looked at only
by `checks`, which can refuse a mask but never choose one.
"""

from tidnorm.masks.calls import MaskFunction, check_mask_function
from tidnorm.masks.router import Router, routers
from tidnorm.masks.source import MaskSource

__all__ = ["MaskFunction", "MaskSource", "Router", "check_mask_function", "routers"]
