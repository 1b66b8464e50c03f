"""How a per-channel scale and shift passes through PyTorch's operations.

The name of an operation says whether it can commute with them. Where the channels end up is found by running
it on a tensor of channel numbers, so equal sizes (T = C) mislead nothing. Other operations pin their inputs.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tidnorm.fold.graph import Affine, Pooling, Value


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CASTS = _names("to type type_as float double half bfloat16 cpu cuda contiguous clone detach data")
DROPOUTS = _names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
_MOVES = _names(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t T mT swapaxes
    swapdims movedim moveaxis getitem select narrow index_select gather take_along_dim expand expand_as
    broadcast_to repeat repeat_interleave tile roll flip chunk split tensor_split unbind mean
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"""
)
_JOINS = _names("cat concat concatenate stack")
# What these return is the same for a rescaled tensor.
_METADATA = _names(
    """shape size dim ndim ndimension numel nelement len dtype device layout stride is_contiguous is_nested
    is_cuda is_cpu is_meta is_sparse is_floating_point is_complex requires_grad grad_fn is_leaf get_device
    element_size hash zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones
    new_empty new_full isfinite isnan isinf"""
)
# These hand Python the values in a tensor, or a size that depends on them.
_VALUE_READS = _names("bool int float index item tolist numpy array equal allclose is_nonzero contains")
_DATA_SIZED = _names(
    "nonzero argwhere unique unique_consecutive masked_select bincount one_hot pack_padded_sequence"
)
# Any other operation may take a tensor of one integer as a size.
_ARITHMETIC = _names("add sub rsub mul div eq ne lt le gt ge clamp where masked_fill") | _CASTS
_SYNONYMS = {
    "radd": "add",
    "rmul": "mul",
    "multiply": "mul",
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "subtract": "sub",
    "mm": "matmul",
}
_AUGMENTED = {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__itruediv__": "div_"}


@lru_cache(1024)
def _parsed(function: Any) -> tuple[str, bool]:
    """The plain name, and whether the operation works in place."""
    name = getattr(function, "__name__", "an operation")
    name = function.__self__.__name__ if name == "__get__" else name
    name = _AUGMENTED.get(name, name)
    in_place = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__"
    return _SYNONYMS.get(name.strip("_"), name.strip("_")), in_place


def tensors_among(items: Iterable[Any]) -> list[Tensor]:
    """`tensors_in` for what torch's functions take and return, at a fraction of its cost."""
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_among(item)
        elif type(item) is slice:
            found += tensors_among((item.start, item.stop, item.step))
    return found


def only_describes(function: Any, result: Any) -> bool:
    return _parsed(function)[0] in _METADATA and not isinstance(result, Tensor)


class Operation:
    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.function, self.args, self.kwargs, self.result = function, args, kwargs, result
        self.name, self.in_place = _parsed(function)
        self.in_place |= kwargs.get("inplace") is True and self.name not in DROPOUTS
        self.tensors = tensors_among((*args, *kwargs.values()))
        self.results = tensors_among((result,))

    @property
    def is_random(self) -> bool:
        return any(word in self.name for word in ("rand", "empty", "bernoulli", "multinomial", "normal"))

    @property
    def reads_values(self) -> bool:
        if self.name in _VALUE_READS:
            return not isinstance(self.result, Tensor)  # Some are casts too.
        if self.name in _DATA_SIZED or (self.name == "where" and len(self.args) == 1):
            return True
        if self.name == "getitem" and any(index.dtype == torch.bool for index in self.tensors[1:]):
            return True
        if self.name in ("repeat_interleave", "tensor_split"):
            return len(self.tensors) > 1
        return self.name not in _ARITHMETIC and any(map(_is_integer, self.tensors))

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def inputs(self) -> list[Tensor]:
        """The tensors whose content is read."""
        if self.name in _METADATA:
            return []
        if self.name in _CASTS or self.name.endswith("_as"):
            return self.tensors[:1]
        return self.tensors

    def on(self, first: Any) -> Any:
        """The result for another first argument."""
        return self.function(first, *self.args[1:], **self.kwargs)


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.ndim and tensor.dtype in (torch.int64, torch.int32)


Lookup = Callable[[Any], Value | None]
# The inputs that the scale passes through, and the value of each tensor in the result.
Passage = tuple[list[Value], list[Value]]


def follow(operation: Operation, lookup: Lookup, constant: Callable[[Any], str | None]) -> Passage | None:
    """Carry traced values through an operation. None if it does not commute with a scale and shift."""
    results = operation.results
    if not (operation.args and results) or "out" in operation.kwargs:
        return None
    if not all(result.is_floating_point() for result in results):
        return None
    name = operation.name
    if name in ("add", "sub", "mul", "div") and (passage := _per_channel(operation, lookup, constant)):
        return passage
    if name in ("add", "sub"):
        return _add(operation, lookup)
    if name in ("mul", "div", "masked_fill", "where"):
        weighting = _as_weighting(operation, lookup)
        return weighting and _weigh(*weighting, divide=name == "div", lookup=lookup)
    if name in _JOINS:
        return _move(operation, list(operation.args[0]), lookup)
    value = lookup(operation.args[0])
    if value is None:
        return None
    if name in _CASTS or (name in DROPOUTS and not _drops(operation)):
        return [value], [_derived(value)]
    if name in _MOVES and not operation.in_place:
        return _move(operation, [operation.args[0]], lookup)
    return _sum(operation, value) if name == "sum" else None


def _drops(dropout: Operation) -> bool:
    return bool(
        dropout.argument(1, "p", 0.5) and dropout.argument(2, "training", dropout.kwargs.get("train"))
    )


def _derived(value: Value, **changes: Any) -> Value:
    return replace(value, aliases=[], spoiled=None, reads=0, **changes)


def _channel_numbers(tensor: Tensor, axis: int) -> Tensor:
    numbers = torch.arange(1, tensor.shape[axis] + 1, dtype=torch.float32, device=tensor.device)
    return torch.empty_like(tensor, dtype=torch.float32).copy_(numbers.view(-1, *[1] * (-axis - 1)))


def _channel_axis(probe: Tensor, width: int) -> int | None:
    for axis in range(-1, -probe.ndim - 1, -1):
        if probe.shape[axis] == width and ((probe - _channel_numbers(probe, axis)).abs() < 0.25).all():
            return axis
    return None


def _move(operation: Operation, tensors: list[Tensor], lookup: Lookup) -> Passage | None:
    values = [value for value in map(lookup, tensors) if value is not None and value.pooling is None]
    if (
        len(values) < len(tensors)
        or any(tensor.is_nested for tensor in tensors)
        or len({(value.shift, value.gains) for value in values}) != 1
    ):
        return None
    if operation.name in ("view", "reshape") and values[0].axis == -1:  # Common, and plain without a probe.
        before, after = tensors[0], operation.result
        if (before.shape[-1:], before.dtype) == (after.shape[-1:], after.dtype):
            return values, [_derived(values[0])]
    probes = [_channel_numbers(tensor, value.axis) for tensor, value in zip(tensors, values, strict=True)]
    try:
        moved = operation.on(probes if operation.name in _JOINS else probes[0])
    except RuntimeError:  # A view that only the real tensor's strides or dtype allow.
        return None
    axes = [_channel_axis(probe, tensors[0].shape[values[0].axis]) for probe in tensors_among([moved])]
    if None in axes:
        return None
    writer = values[0].writer if len(values) == 1 else None
    return values, [_derived(values[0], axis=axis, writer=writer) for axis in axes]


def _add(operation: Operation, lookup: Lookup) -> Passage | None:
    if len(operation.args) != 2 or operation.kwargs:
        return None
    left, right = map(lookup, operation.args)
    if left is None or right is None or left.pooling or right.pooling or left.axis != right.axis:
        return None
    if len({tensor.shape[left.axis] for tensor in operation.args}) > 1:
        return None
    if left.shift and right.shift and left.gains != right.gains:
        return None
    shift = left.shift + right.shift if operation.name == "add" else left.shift - right.shift
    return [left, right], [_derived(left if left.shift else right, shift=shift, writer=None)]


def _per_channel(
    operation: Operation, lookup: Lookup, constant: Callable[[Any], str | None]
) -> Passage | None:
    """A gain or a bias that the model applies itself, as after a norm that has none."""
    if len(operation.args) != 2 or operation.kwargs:
        return None
    tensor, vector = operation.args[
        :: -1 if operation.name in ("add", "mul") and constant(operation.args[0]) else 1
    ]
    value, names, is_gain = lookup(tensor), constant(vector), operation.name in ("mul", "div")
    if (
        value is None
        or names is None
        or value.pooling
        or not (is_gain or value.shift)
        or vector.ndim < -value.axis
    ):
        return None
    if not 1 < vector.numel() == vector.shape[value.axis] == tensor.shape[value.axis]:
        return None
    exact, sign = vector.flatten().cpu().double(), 1 if operation.name in ("add", "mul") else -1
    step = Affine(exact**sign, 0 * exact) if is_gain else Affine(exact**0, sign * exact / value.shift)
    gains = f"{value.gains} {operation.name} {names}" if value.shift else ""
    return [value], [
        _derived(value, outer=step.after(value.outer) if gains else None, gains=gains, writer=None)
    ]


def _as_weighting(operation: Operation, lookup: Lookup) -> tuple[Tensor, Tensor | float] | None:
    """The tensor and its factor, if the operation is a product, a quotient or a masking with zeros."""
    if operation.kwargs:
        return None
    match operation.name, operation.args:
        case "mul", (one, other):
            swap = lookup(one) is None or torch.as_tensor(other).numel() > one.numel()
            return (other, one) if swap else (one, other)
        case "div", (tensor, divisor):
            return tensor, divisor
        case "masked_fill", (tensor, hidden, int() | float() as filler) if filler == 0:
            return tensor, ~hidden
        case "where", (kept, tensor, int() | float() as filler) if filler == 0 and kept.dtype == torch.bool:
            return tensor, kept
    return None


def _weigh(tensor: Tensor, factor: Tensor | float, divide: bool, lookup: Lookup) -> Passage | None:
    """Multiplication by a number, or by one weight per token."""
    if (value := lookup(tensor)) is None:
        return None
    if not isinstance(factor, Tensor):
        if value.pooling or not factor:
            return None
        return [value], [_derived(value, shift=value.shift * factor ** (-1 if divide else 1), writer=None)]
    if factor.ndim >= -value.axis and factor.shape[value.axis] != 1:
        return None
    if value.shift == 0:
        return [value], [_derived(value, writer=None)]
    weights, summed, fractional = value.pooling or _unweighted(tensor)
    weights = weights / factor if divide else weights * factor
    fractional |= divide or bool((factor.float().frac() != 0).any())
    return [value], [_pooled(value, value.axis, Pooling(weights, summed, fractional))]


def _sum(operation: Operation, value: Value) -> Passage | None:
    tensor, dims = operation.args[0], operation.argument(1, "dim")
    if dims is None:
        return None
    dims = [dim % tensor.ndim - tensor.ndim for dim in ([dims] if isinstance(dims, int) else dims)]
    if not dims or value.axis in dims:
        return None
    dropped = 0 if operation.result.ndim == tensor.ndim else sum(dim > value.axis for dim in dims)
    if value.shift == 0:
        return [value], [_derived(value, axis=value.axis + dropped, writer=None)]
    weights, _, fractional = value.pooling or _unweighted(tensor)
    return [value], [_pooled(value, value.axis + dropped, Pooling(operation.on(weights), True, fractional))]


def _unweighted(tensor: Tensor) -> Pooling:
    return Pooling(torch.ones_like(tensor, dtype=torch.float32), summed=False, fractional=False)


def adds_up_to_one(sums: Tensor) -> bool:
    return bool(((sums - 1).abs() < 1e-4).all())


def _pooled(value: Value, axis: int, pooling: Pooling) -> Value:
    # Weights of 1 alone prove nothing: the example's mask may have had no padding.
    finished = pooling.summed and pooling.fractional and adds_up_to_one(pooling.weights)
    return _derived(value, axis=axis, writer=None, pooling=None if finished else pooling)
