"""Pooling the column sums over ranks: one all-reduce each way, and none once the layer is frozen."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tidnorm.kernels import reference
from tidnorm.kernels.contract import FROZEN, PASSES, Rule

# A layer freezes on its device, and asking costs a host sync. So for each `counters` buffer we keep how
# many more calls are sure to be unfrozen, and ask again only when those are used up. Every rank makes the
# same calls, so all stop communicating together.
_unfrozen_calls: WeakIdKeyDictionary = WeakIdKeyDictionary()
_KNOWN_FROZEN = -1


def must_pool(counters: Tensor, rule: Rule) -> bool:
    """Whether this forward pass has to communicate. Call it once per pass."""
    left = _unfrozen_calls.get(counters, 0)
    if left == 0:
        if counters.is_cuda and torch.cuda.is_current_stream_capturing():
            return True
        values = counters.tolist()
        left = _KNOWN_FROZEN if values[FROZEN] else max(1, int(rule.freeze_after) - values[PASSES])
    _unfrozen_calls[counters] = left if left == _KNOWN_FROZEN else left - 1
    return left != _KNOWN_FROZEN


def pooled_last(counters: Tensor) -> bool:
    """What `must_pool` last said."""
    return bool(_unfrozen_calls.get(counters, 0) != _KNOWN_FROZEN)


def forget_phase(counters: Tensor) -> None:
    """To be called when the phase or the schedule is changed from outside."""
    _unfrozen_calls.pop(counters, None)


def pool_moments(sums: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The moments of all ranks' tokens, as one part."""
    # Raw power sums add up over ranks; float64 keeps their difference accurate.
    count, mean, var = reference.merge(sums.double())
    powers = torch.stack([count, count * mean, count * (var + mean.square())])
    dist.all_reduce(powers, group=group)
    mean, square = powers[1:] / powers[0].clamp(min=1)
    return torch.stack([powers[0], mean, (square - mean.square()).clamp(min=0)]).to(sums.dtype)[None]


def pool_gradients(
    totals: Tensor, penalty_grad: Tensor | None, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """All ranks' backward sums as one part, and the sum of their gradients of the shared penalty."""
    last = totals.new_zeros(1) if penalty_grad is None else penalty_grad[:1].to(totals.dtype)
    message = torch.cat([totals.flatten(), last])
    dist.all_reduce(message, group=group)
    return message[:-1].view(1, *totals.shape), message[-1:]
