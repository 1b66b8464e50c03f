"""Brings a model's padding mask to its norms, with no edit to the model.

Hooks note the arguments of the modules around each norm (`calls`). The first time a norm runs on arguments
of a new form, `choice` picks the mask that belongs to its tokens, by `trials` where names and shapes leave
any doubt. Where no argument is a mask, `implied` looks for the model's own rule, and `unseen` for signs that
it was missed. After that the norm's `Route` is a lookup, which `torch.compile` can trace.
"""

from tidnorm.surgery.routing.router import MaskFunction, Router, routers
from tidnorm.surgery.routing.site import Site

__all__ = ["MaskFunction", "Router", "Site", "routers"]
