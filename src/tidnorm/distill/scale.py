"""The start of a norm that no linear layer writes to, such as the one after the embeddings."""

import torch
from torch import Tensor, nn

from tidnorm.distill.affine import ChannelAffine
from tidnorm.distill.calibration import Rows

_PRIOR_TOKENS = 300  # An embedding's row moves halfway once it has been seen this often.


def fit_scale(stand_in: ChannelAffine, rows: Rows, tables: list[nn.Embedding]) -> None:
    """Divide by the typical token's deviation. Embeddings can carry each token's own."""
    x, target = rows.x, rows.target
    deviation = (x.norm(dim=1) / target.norm(dim=1).clamp(min=1e-6)).median().clamp(min=1e-6)
    indexed = [(table, ids[:, 0]) for table, ids in zip(tables, rows.inputs, strict=False)]
    indexed.sort(key=lambda entry: -entry[0].num_embeddings)
    for rank, (table, ids) in enumerate(indexed):
        rest = x - table.weight[ids]
        if rank == 0 and table.weight[ids].var(0).sum() > rest.var(0).sum():
            _equalise(table.weight, rest, deviation, stand_in.norm.centred)
        else:
            _move_rows(table.weight, ids, target * deviation - x)
        x = rest + table.weight[ids]
    stand_in.log_scale.fill_(-deviation.log())
    stand_in.shift.copy_((target - x / deviation).mean(0))


def _equalise(table: Tensor, rest: Tensor, deviation: Tensor, centred: bool) -> None:
    """Scale every word, seen or not, as the norm would beside a typical position."""
    typical = rest.median(0).values
    sums = table + typical
    if centred:
        sums -= sums.mean(1, keepdim=True)
    squares = sums.square().mean(1, keepdim=True) + (rest - typical).square().mean(1).median()
    table.copy_(sums * deviation / squares.sqrt().clamp(min=1e-2 * float(deviation)) - typical)


def _move_rows(table: Tensor, ids: Tensor, residuals: Tensor) -> None:
    counts = torch.bincount(ids, minlength=len(table))
    table.index_add_(0, ids, residuals / (counts[ids, None] + _PRIOR_TOKENS))
