"""Recognise linear maps by what they do with a parameter, whichever module holds it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from tidnorm._core.internals import base_of
from tidnorm.fold.graph import ByTensor, Map, Piece, Value
from tidnorm.fold.inventory import Inventory
from tidnorm.fold.operations import DROPOUTS, Lookup, Operation

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
_TAKE_A_BIAS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class MapCall(NamedTuple):
    """A map with the tensors of this call."""

    map: Map | None  # None if its weights are not parameters.
    input: Tensor | None
    output: Tensor | None
    axis: int = -1
    cannot_read: str | None = None  # Why it could not absorb a scale and shift of its input.


class MapFinder:
    def __init__(self, inventory: Inventory) -> None:
        self._modules, self._parameters, self._names = (
            inventory.modules,
            inventory.parameters,
            inventory.names,
        )
        self._before_bias: set[Value] = set()
        self._constants = ByTensor[str | None]()
        # The views of a parameter that was made or cast in inference mode do not know their base.
        self._by_memory = {
            parameter.untyped_storage().data_ptr(): name
            for name, parameter in self._parameters.items()
            if parameter.is_inference()
        }

    def parameter_behind(self, tensor: Any) -> str | None:
        """The name of the parameter that `tensor` is, or is a view of."""
        name = self._names.get(id(tensor)) or self._names.get(id(base_of(tensor)))
        if name is None and self._by_memory and isinstance(tensor, Tensor):
            return self._by_memory.get(tensor.untyped_storage().data_ptr())
        return name

    def constant(self, tensor: object) -> str | None:
        """The parameters from which alone `tensor` is computed, as `1 + gain` is."""
        return self.parameter_behind(tensor) or self._constants.get(id(tensor))

    def note_constant(self, operation: Operation) -> None:
        names = [self.constant(tensor) for tensor in operation.inputs()]
        if isinstance(operation.result, Tensor):
            fixed = all(names) and not operation.is_random and operation.name not in DROPOUTS
            self._constants.put(operation.result, " ".join(map(str, names)) if fixed else None)

    def is_view(self, operation: Operation) -> bool:
        """Whether the operation only takes views of a parameter, which is no use of it yet."""
        results = operation.results
        return bool(results) and not operation.in_place and all(map(self.parameter_behind, results))

    def in_operation(self, scope: str, operation: Operation) -> MapCall | None:
        name, argument = operation.name, operation.argument
        if name == "linear" or name in _CONVOLUTIONS + _TRANSPOSED:
            x, weight, bias = argument(0, "input"), argument(1, "weight"), argument(2, "bias")
        elif name == "addmm" and len(operation.args) == 3 and not (operation.kwargs or operation.in_place):
            bias, x, weight = operation.args
        elif name == "matmul" and len(operation.args) == 2 and not operation.kwargs:
            (x, weight), bias = operation.args, None
        else:
            return None
        if name in ("linear", "addmm", "matmul") and weight.ndim != 2:
            return None
        if name in ("addmm", "matmul"):
            weight = weight.T
        whole = weight
        if name in _TRANSPOSED and (groups := argument(6, "groups", 1)) == 1:
            weight = weight.transpose(0, 1)
        elif name in _TRANSPOSED and weight.shape[:2] != (groups, 1):  # Its outputs lie along no one axis.
            return None
        found = self._map(scope, weight, bias)
        if found is None or self.parameter_behind(x):
            return None
        module = self._modules[scope]
        if isinstance(module, _TAKE_A_BIAS) and module.bias is None and _covers(whole, module.weight):
            found.free_bias = "bias"
        cannot_read = f"{scope or 'the model'} is a transposed convolution" if name in _TRANSPOSED else None
        if name in _CONVOLUTIONS:
            padding = argument(4, "padding", 0)
            unpadded = padding in (0, "valid") or (not isinstance(padding, int) and set(padding) == {0})
            pointwise_same = padding == "same" and set(weight.shape[2:]) == {1}
            if argument(6, "groups", 1) != 1 or not (unpadded or pointwise_same):
                cannot_read = f"{scope or 'the model'} is a padded or grouped convolution"
        return MapCall(found, x, operation.result, 1 - weight.ndim, cannot_read)

    def in_attention(self, scope: str, call: Operation) -> Iterator[MapCall]:
        """The four maps of an `nn.MultiheadAttention`."""
        module: Any = self._modules[scope]
        if module.in_proj_weight is None:
            weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
        else:
            weights = module.in_proj_weight.chunk(3)
        biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
        for position, keyword in enumerate(("query", "key", "value")):
            found = self._map(scope, weights[position], biases[position])
            if found is not None and found.bias is None:
                found.free_bias = f"in_proj_bias:{position}"
            yield MapCall(found, call.argument(position, keyword), None)
        if found := self._map(f"{scope}.out_proj".lstrip("."), module.out_proj.weight, module.out_proj.bias):
            found.free_bias = "bias" if found.bias is None else None
            yield MapCall(found, None, call.result[0])

    def attach_bias(self, operation: Operation, lookup: Lookup) -> Value | None:
        """Treat the addition in `x @ weight + bias` as part of the map. Returns the value of the sum."""
        if operation.name != "add" or len(operation.args) != 2 or operation.kwargs:
            return None
        for product, bias in (operation.args, operation.args[::-1]):
            value = lookup(product)
            if value is None or value.reads or value.axis != -1 or not self.parameter_behind(bias):
                continue
            found = value.writer
            if found and found.result is value and not found.bias and bias.shape == found.weight.size[:1]:
                found.bias, found.free_bias = self._piece(bias), None
                found.result = Value(value.region, value.axis, writer=found)
                self._before_bias.add(value)
                return found.result
        return None

    def check_unbiased_read(self, value: Value) -> None:
        """A product that is also read without its bias would miss the shift that the bias absorbs."""
        if value in self._before_bias and value.writer and value.writer.source:
            for region in (value.region, value.writer.source.region):
                region.pin(f"{value.writer.weight.parameter} is used both with and without its bias")

    def _map(self, scope: str, weight: Tensor, bias: Tensor | None) -> Map | None:
        if not self.parameter_behind(weight):
            return None
        if bias is not None and not (self.parameter_behind(bias) and bias.shape == weight.shape[:1]):
            return None
        return Map(scope, self._piece(weight), None if bias is None else self._piece(bias))

    def _piece(self, view: Tensor) -> Piece:
        name = str(self.parameter_behind(view))
        offset = view.storage_offset() - self._parameters[name].storage_offset()
        return Piece(name, tuple(view.shape), view.stride(), int(offset))


def _covers(view: Tensor, parameter: Tensor) -> bool:
    return (view is parameter or base_of(view) is parameter) and view.shape == parameter.shape
