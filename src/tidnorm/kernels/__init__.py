"""Masked column sums and per-channel maps: in plain PyTorch, in Numba for the CPU, in Triton for the GPU."""

from tidnorm.kernels.contract import Moments
from tidnorm.kernels.dispatch import backend_for, moments

__all__ = ["Moments", "backend_for", "moments"]
