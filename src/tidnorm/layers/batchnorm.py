"""Batch normalization over real tokens, and the base of its variants."""

from copy import deepcopy
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from tidnorm._core.errors import InputError, TidnormError
from tidnorm._core.internals import recomputing, table
from tidnorm.kernels import Moments, compiled, distributed, eager, reference
from tidnorm.kernels.contract import COUNT, FROZEN, MEAN, PASSES, SKIPPED, VAR, Rule, State
from tidnorm.layers.base import Norm
from tidnorm.layers.history import History


class BatchNorm(Norm):
    """Base class of the norms that run on the fused kernels. A subclass chooses the `Rule`.

    Args:
        eps: Added to the variance.
        momentum: The share of a batch in the running statistics, which start from the first batch.
        sync: True or a process group pools the statistics over ranks; False keeps each rank's own. It
            has to be set where there are several ranks, because either guess can hang or drift.

    A forward pass and its backward update the running statistics once, in the backward pass. A forward
    pass under `no_grad` changes nothing.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    counters: Tensor
    tid_sums: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.05,
        affine: bool = True,
        sync: bool | dist.ProcessGroup | None = None,
        **layout: Any,
    ) -> None:
        super().__init__(num_features, affine=affine, **layout)
        self._require(eps > 0, "eps", eps, "positive")
        self._require(momentum is not None and 0 <= momentum <= 1, "momentum", momentum, "from 0 to 1")
        self.eps, self.momentum, self.sync = float(eps), float(momentum), sync
        device = layout.get("device")
        dtype = torch.promote_types(layout.get("dtype") or torch.get_default_dtype(), torch.float32)
        self.register_buffer("running_mean", torch.zeros(num_features, device=device, dtype=dtype))
        self.register_buffer("running_var", torch.ones(num_features, device=device, dtype=dtype))
        self.register_buffer("num_batches_tracked", torch.zeros((), device=device, dtype=torch.int64))
        self.register_buffer("counters", torch.zeros(3, device=device, dtype=torch.int64))
        self.register_buffer("tid_sums", torch.zeros(3, device=device, dtype=dtype), persistent=False)
        self._history = History()
        self.known_frozen = False  # What `frozen` last said, for code that cannot wait for the device.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.sync)] = self.sync  # A process group cannot be copied, and `fold` copies the model.
        copy = memo[id(self)] = object.__new__(type(self))
        copy.__setstate__(deepcopy(vars(self), memo))
        return copy

    @property
    def frozen(self) -> bool:
        """Whether training uses the running statistics. Like the two counts, it waits for the device."""
        self.known_frozen = bool(self.counters[FROZEN])
        return self.known_frozen

    @property
    def passes(self) -> int:
        """Training passes on batch statistics so far."""
        return int(self.counters[PASSES])

    @property
    def skipped(self) -> int:
        """Batches kept out of the running statistics because they held a non-finite value."""
        return int(self.counters[SKIPPED])

    @property
    def last_moments(self) -> Moments | None:
        """The moments of the last eager training call. Their count is 0 if it used the running ones."""
        call = self._history.last
        if call is None:
            return None
        return Moments(call.stats[COUNT, 0], call.stats[MEAN], call.stats[VAR])

    def freeze(self) -> None:
        """Train on the running statistics from now on, and stop updating them."""
        self.counters[FROZEN] = 1
        self._note_phase()

    def take_tid(self) -> Tensor:
        """Return and clear three sums over the training passes: of mean TID, of variance TID, and of 1."""
        sums = self.tid_sums.clone()
        self.tid_sums.zero_()
        return sums

    def scale_shift(self) -> tuple[Tensor, Tensor]:
        scale, gain = (self.running_var + self.eps).rsqrt(), self.gain()
        if gain is not None:
            scale = scale * gain
        shift = -scale * self.running_mean
        return scale, shift if self.bias is None else shift + self.bias

    def options(self) -> dict[str, Any]:
        sync = self.sync if isinstance(self.sync, bool) else None  # A process group is no plain data.
        return {"eps": self.eps, "momentum": self.momentum, "sync": sync, **super().options()}

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for buffer in self._state():
            buffer.zero_()
        self.running_var.fill_(1)
        self._note_phase()

    def process_group(self) -> dist.ProcessGroup | None:
        """The ranks to pool over, or None for this one alone."""
        if self.sync is False or self.known_frozen or not (dist.is_available() and dist.is_initialized()):
            return None
        if self.sync is None and dist.get_world_size() > 1:
            raise TidnormError(
                f"{self.name} is training on one of {dist.get_world_size()} ranks, and sync is not set. "
                "Pass sync=True to pool the statistics over ranks, or sync=False to keep each rank's own."
            )
        group = dist.group.WORLD if self.sync is None or self.sync is True else self.sync
        return group if dist.get_world_size(group) > 1 else None

    def _note_phase(self) -> None:
        distributed.forget_phase(self.counters)
        self.known_frozen = not self.counters.is_meta and self.frozen

    def _rule(self) -> Rule:
        return Rule(self.eps, self.momentum)

    def _state(self) -> State:
        buffers = table(self, "buffers")  # Attribute access to a buffer is ten times slower.
        return State(
            buffers["running_mean"],
            buffers["running_var"],
            buffers["num_batches_tracked"],
            buffers["counters"],
            buffers["tid_sums"],
        )

    def _normalize(self, x: Tensor, mask: Tensor | None) -> Tensor:
        weight, bias, state = self.gain(), self.bias, self._state()
        self._check_input(x, weight, bias, state)
        if not self.training:
            return self._evaluate(x, weight, bias, state)
        rule, group = self._rule(), self.process_group()
        if torch.compiler.is_compiling():
            name = None if group is None else group.group_name
            stats = compiled.record(x, mask, state, rule, name)
            y, penalties = compiled.Normalize.apply(x, mask, weight, bias, stats, state, rule, name)
            self._keep_compiled_penalty(penalties)
            if torch.is_grad_enabled() and not y.requires_grad:
                reference.update(stats, state, rule)
            return y

        again = recomputing()
        prior = self._history.prior_for_recomputing(state) if again else state
        if group is not None and not distributed.must_pool(prior.counters, rule):
            group = None
        call = eager.TrainingPass(prior, state, rule, group)
        y = self._run(x, mask, weight, bias, call)
        if not again:
            self._history.add(call)
            if not y.requires_grad and torch.is_grad_enabled():  # No backward pass will come.
                reference.update(call.stats, state, rule)
                call.finished = True
        return y

    def _run(
        self,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        call: eager.TrainingPass,
    ) -> Tensor:
        return eager.normalize(x, mask, weight, bias, call)

    def _keep_compiled_penalty(self, penalties: Tensor) -> None:
        pass

    def _check_input(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, state: State) -> None:
        # The kernels work on addresses, so nothing further down would catch these.
        if not x.is_floating_point():
            raise InputError(f"{self.name} needs floating-point input, not {x.dtype}.")
        device, width = x.device, self.num_features
        for vector in (state.mean, state.var, weight, bias):
            if vector is not None and (vector.device != device or vector.numel() != width):
                raise InputError(
                    f"{self.name} got input of {width} channels on {device}, but holds a tensor "
                    f"{tuple(vector.shape)} on {vector.device}."
                )

    def _evaluate(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, state: State) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        mean, var, weight, bias = (
            vector if vector is None or vector.dtype == dtype else vector.to(dtype)
            for vector in (state.mean, state.var, weight, bias)
        )
        rows = x.reshape(-1, self.num_features)
        return F.batch_norm(rows, mean, var, weight, bias, False, 0.0, self.eps).view(x.shape)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        mean, var = state_dict.get(f"{prefix}running_mean"), state_dict.get(f"{prefix}running_var")
        if mean is not None and var is not None and not mean.is_meta:
            # A stock batch norm has no counters, and its statistics may come without a count.
            for name in ("counters", "num_batches_tracked"):
                own = getattr(self, name)
                state_dict.setdefault(
                    prefix + name, torch.zeros_like(own, device="cpu") if own.is_meta else own
                )
            if not state_dict[f"{prefix}num_batches_tracked"]:
                state_dict[f"{prefix}num_batches_tracked"] = (mean.any() | (var != 1).any()).long()
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._note_phase()


class MaskedBatchNorm(BatchNorm):
    """Batch normalization whose statistics come from real tokens only. Padded rows get the same map.

    With `clamp`, each channel is first held between the two rows of `bounds`, which `distill` sets.
    """

    bounds: Tensor

    def __init__(self, num_features: int, *args: Any, clamp: bool = False, **options: Any) -> None:
        super().__init__(num_features, *args, **options)
        self.clamp = clamp
        if clamp:
            self.register_buffer("bounds", torch.stack([-self.running_var, self.running_var]) * torch.inf)

    def options(self) -> dict[str, Any]:
        return super().options() | ({"clamp": True} if self.clamp else {})

    def _normalize(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return super()._normalize(x.clamp(*self.bounds.to(x.dtype)) if self.clamp else x, mask)
