"""How well conditioned each norm's input is."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tidnorm._core.batches import Batch
from tidnorm._core.models import unwrap
from tidnorm._core.tensors import real_rows, widened
from tidnorm.diagnose.calls import NormCall, as_in_training
from tidnorm.diagnose.cases import read_cases
from tidnorm.diagnose.norms import NormLayer, batch_norms, token_norms
from tidnorm.diagnose.probe import probing
from tidnorm.masks import MaskFunction

MAX_CHANNELS = 4096  # Memory grows with the square of the width, and time with its cube.


class Conditioning(NamedTuple):
    """From the eigenvalues `e1 >= e2 >= ...` of `X'X / N`, where X holds the real tokens of a norm's input.

    `c_max` is `e1`. `c_50` and `c_80` are `e1` over the eigenvalue 50% and 80% of the way down, and are
    infinite when that one is zero to working precision.
    """

    c_max: float
    c_50: float
    c_80: float


class Spectra:
    """Pools `X'X` of every norm over the calls that it is shown."""

    def __init__(self) -> None:
        self._sums: dict[NormLayer, tuple[Tensor, int]] = {}

    def observe(self, call: NormCall) -> None:
        if call.x.shape[-1] > MAX_CHANNELS:
            return
        rows = widened(real_rows(call.x, call.real))
        with torch.autocast(rows.device.type, enabled=False):
            product = (rows.T @ rows).cpu().double()
        total, count = self._sums.get(call.norm, (torch.zeros_like(product), 0))
        if total.shape == product.shape:  # A norm without weights may serve several widths.
            self._sums[call.norm] = total + product, count + len(rows)

    def result(self) -> dict[str, Conditioning]:
        return {norm.name: _summarise(total / count) for norm, (total, count) in self._sums.items() if count}


def _summarise(second_moment: Tensor) -> Conditioning:
    if not second_moment.isfinite().all():
        return Conditioning(math.nan, math.nan, math.nan)
    eigenvalues = torch.linalg.eigvalsh(second_moment).flip(0).tolist()
    largest = eigenvalues[0]

    def ratio(percent: int) -> float:
        value = eigenvalues[math.ceil(percent * len(eigenvalues) / 100) - 1]
        return largest / value if value > largest * torch.finfo(torch.float32).eps else math.inf

    return Conditioning(largest, ratio(50), ratio(80))


def conditioning(
    model: nn.Module, batches: Iterable[Batch], mask: MaskFunction | None = None
) -> dict[str, Conditioning]:
    """The conditioning of every norm's input, LayerNorm's too, in one pass with the norms as in training.

    The model is left untouched. Norms wider than 4,096 channels are left out.
    """
    model, spectra = unwrap(model), Spectra()
    with probing(model, batch_norms(model) + token_norms(model)) as probe:
        for case in read_cases(model, batches, mask):
            probe.run(case, as_in_training, spectra.observe)
    return spectra.result()
