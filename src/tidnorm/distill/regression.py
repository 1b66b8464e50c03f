"""Ridge regression of a norm's target on its input and on the features of the layer that writes to it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Fit(NamedTuple):
    """`scale * (x + features @ update.T + offset)` is near the target."""

    scale: Tensor
    update: Tensor
    offset: Tensor


def regress(
    features: Tensor, x: Tensor, target: Tensor, weights: Tensor, ridge: Tensor | float
) -> Fit | None:
    """Rows are tokens. `weights` is per channel; `ridge` is relative to the features' median variance."""
    mean = features.mean(0)
    features = features - mean
    sides = torch.cat([x, target], 1)
    side_means = sides.mean(0)
    sides -= side_means
    gram = _gram(features)
    variances = gram.diagonal()
    # The second term covers rounding, which on a massive feature exceeds the first.
    variances += ridge * torch.maximum(variances.median(), 1e-2 * variances.mean()) + 1e-5 * variances
    factor, failed = torch.linalg.cholesky_ex(gram)
    if failed:
        return None
    slopes = torch.cholesky_solve(features.T @ sides, factor)
    rest_x, rest_target = sides.addmm_(features, slopes, alpha=-1).chunk(2, 1)
    scale = ((rest_x * rest_target).mean(0) @ weights) / (rest_x.square().mean(0) @ weights)
    if not scale > 0:
        return None
    (slope_x, slope_target), (mean_x, mean_target) = slopes.chunk(2, 1), side_means.chunk(2)
    update = slope_target / scale - slope_x
    return Fit(scale, update.T, mean_target / scale - mean_x - mean @ update)


def _gram(features: Tensor, block: int = 512) -> Tensor:
    """The lower triangle, which is all that a Cholesky factorisation reads."""
    gram = features.new_zeros(features.shape[1], features.shape[1])
    for start in range(0, len(gram), block):
        end = start + block
        gram[start:end, :end] = features[:, start:end].T @ features[:, :end]
    return gram
