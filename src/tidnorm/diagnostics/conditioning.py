"""How well conditioned each norm's input is."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tidnorm.batches import Batch
from tidnorm.diagnostics.cases import read_cases
from tidnorm.diagnostics.probe import probing
from tidnorm.diagnostics.sites import Site, batch_norm_sites, token_norm_sites
from tidnorm.diagnostics.statistics import widened
from tidnorm.diagnostics.visits import Visit, as_in_training
from tidnorm.wrappers import unwrap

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
        self._sums: dict[Site, tuple[Tensor, int]] = {}

    def observe(self, visit: Visit) -> None:
        if visit.x.shape[-1] > MAX_CHANNELS:
            return
        rows = widened(visit.x.flatten(0, -2) if visit.real is None else visit.x[visit.real])
        with torch.autocast(rows.device.type, enabled=False):
            product = (rows.T @ rows).cpu().double()
        total, count = self._sums.get(visit.site, (torch.zeros_like(product), 0))
        if total.shape == product.shape:  # A norm without weights may serve several widths.
            self._sums[visit.site] = total + product, count + len(rows)

    def result(self) -> dict[str, Conditioning]:
        return {site.name: _summarise(total / count) for site, (total, count) in self._sums.items() if count}


def _summarise(second_moment: Tensor) -> Conditioning:
    if not second_moment.isfinite().all():
        return Conditioning(math.nan, math.nan, math.nan)
    eigenvalues = torch.linalg.eigvalsh(second_moment).flip(0).tolist()
    largest = eigenvalues[0]

    def ratio(percent: int) -> float:
        value = eigenvalues[math.ceil(percent * len(eigenvalues) / 100) - 1]
        return largest / value if value > largest * torch.finfo(torch.float32).eps else math.inf

    return Conditioning(largest, ratio(50), ratio(80))


def conditioning(model: nn.Module, batches: Iterable[Batch]) -> dict[str, Conditioning]:
    """The conditioning of every norm's input, LayerNorm's too, in one pass with the norms as in training.

    The model is left untouched. Norms wider than 4,096 channels are left out.
    """
    model, spectra = unwrap(model), Spectra()
    with probing(model, batch_norm_sites(model) + token_norm_sites(model)) as probe:
        for case in read_cases(model, batches):
            probe.run(case, as_in_training, spectra.observe)
    return spectra.result()
