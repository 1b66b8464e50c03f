"""Export a model to ONNX with dynamic shapes, and check the file in ONNX Runtime."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tidnorm._core import agreement
from tidnorm._core.batches import Batch, inputs_for
from tidnorm._core.errors import InputError, TidnormError, import_extra
from tidnorm._core.files import atomic_files
from tidnorm._core.models import unwrap
from tidnorm._core.tensors import named_tensors


@dataclass
class ExportReport:
    """The outcome of `export_onnx`.

    Attributes:
        inputs: Each input's shape, with a name where the size is free.
        operators: The number of nodes of each type.
        error: The largest relative L2 distance between ONNX Runtime and PyTorch.
        shapes_checked: On how many sizes of input that was measured.
    """

    inputs: dict[str, list[int | str]]
    outputs: list[str]
    operators: Counter[str]
    error: float
    shapes_checked: int

    def __str__(self) -> str:
        inputs = ", ".join(f"{name} ({', '.join(map(str, shape))})" for name, shape in self.inputs.items())
        norms = sum(count for name, count in self.operators.items() if "Norm" in name)
        return (
            f"Inputs: {inputs}\nOutputs: {', '.join(self.outputs)}\n"
            f"{self.operators.total()} nodes, {norms} of them normalization. ONNX Runtime is within "
            f"{self.error:.1e} of PyTorch on {self.shapes_checked} input shapes."
        )


def export_onnx(
    model: nn.Module, example: Batch, path: str | os.PathLike[str], *, overwrite: bool = False
) -> ExportReport:
    """Write the model's eval-mode function as ONNX. Nothing is written unless ONNX Runtime agrees with it.

    The example's tensors become the inputs, named after the model's arguments, and its other arguments
    become constants. Every size that the model leaves free is free in the file. Past 2 GB the weights go
    into a second file, `<path>.data`.
    """
    path = Path(path)
    require_free(path, overwrite)
    model = unwrap(model)
    if any(parameter.dtype == torch.bfloat16 for parameter in model.parameters()):
        raise InputError("ONNX Runtime cannot check a bfloat16 model on the CPU. Export model.float().")
    flat = _Flat(model, example)
    # Under its final name, because a large file refers to its weights' file by name.
    with agreement.exactly(flat), atomic_files(path.parent, last=path.name) as draft:
        return _write_checked(flat, draft / path.name)


def require_free(path: Path, overwrite: bool) -> None:
    """Refuse, before any work, a path that the export would have to destroy something at."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the file to write, such as {path / 'model.onnx'}.")
    for taken in (path, path.with_name(f"{path.name}.data")):
        if taken.exists() and not overwrite:
            raise InputError(f"{taken} already exists. Choose another name, or ask to overwrite it.")


class _Flat(nn.Module):
    """The model as a function from the example's tensors to a tuple of tensors."""

    def __init__(self, model: nn.Module, example: Batch) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs_for(model, example)
        self.example = self.inputs.tensors()
        if not self.example:
            raise InputError(
                "The example has no tensor among its arguments, so the file would have no input."
            )
        if all(tensor.shape[:1] == (1,) for tensor in self.example.values()):
            # The exporter takes a size of 1 for a constant.
            self.example = {name: torch.cat([tensor, tensor]) for name, tensor in self.example.items()}

    def named_outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        args, kwargs = self.inputs.changed(dict(zip(self.example, tensors, strict=True))).split()
        named = {}
        for path, tensor in named_tensors(self.model(*args, **kwargs)):
            if any(str(key).startswith(".") for key in path[1:]):
                continue  # Inside an object such as a cache.
            keys = path if path and isinstance(path[0], str) else ("output", *path)
            named["_".join(map(str, keys))] = tensor
        return named

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(*tensors).values())


def _write_checked(flat: _Flat, path: Path) -> ExportReport:
    try:
        return _check(flat, path, _convert(flat, path, strict=False))
    except TidnormError as error:
        # The usual tracer takes `len(batch)` for a constant. The strict one does not, but accepts less code.
        try:
            for written in path.parent.iterdir():
                written.unlink()
            return _check(flat, path, _convert(flat, path, strict=True))
        except Exception:
            raise error from error.__cause__


def _convert(flat: _Flat, path: Path, *, strict: bool) -> Counter[str]:
    import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    tensors = tuple(flat.example.values())
    outputs = [f"{name}_out" if name in flat.example else name for name in flat.named_outputs(*tensors)]
    free = tuple(dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in tensors)
    try:
        with _hushed(), _masks_unread(flat):
            program = torch.onnx.export(
                torch.export.export(flat, tensors, dynamic_shapes=(free,), strict=True) if strict else flat,
                tensors,
                input_names=list(flat.example),
                output_names=outputs,
                dynamic_shapes=(free,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TidnormError(
            f"PyTorch cannot export this {type(flat.model).__name__} to ONNX: {cause}"
        ) from error
    assert program is not None
    # The exporter notes on every node the source files of this machine that it came from.
    import_extra("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(program.model)
    program.save(path)
    return Counter(node.op_type for node in program.model.graph.all_nodes())


@contextmanager
def _masks_unread(model: nn.Module) -> Iterator[None]:
    """torch's stacks read a mask's values to see if it is causal: only a hint, and not traceable."""

    def hint(stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, position = (
            ("is_causal", 3) if isinstance(stack, nn.TransformerEncoder) else ("tgt_is_causal", 6)
        )
        return None if len(args) > position else (args, kwargs | {name: bool(kwargs.get(name))})

    stock = (nn.TransformerEncoder.forward, nn.TransformerDecoder.forward)
    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).forward in stock:
                hooks.enter_context(module.register_forward_pre_hook(hint, with_kwargs=True))
        yield


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporter warns of much that is harmless. What is not, the check finds."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _check(flat: _Flat, path: Path, operators: Counter[str]) -> ExportReport:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {node.name: node.shape for node in session.get_inputs()}
    errors = []
    for batch in _resized(flat.example):
        try:
            expected = agreement.all_outputs(flat, tuple(batch.values()))
        except (RuntimeError, ValueError, IndexError, AssertionError):  # The model itself needs that size.
            continue
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in batch.items())
        try:
            actual = session.run(None, {name: batch[name].cpu().contiguous().numpy() for name in inputs})
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise TidnormError(
                f"The exported graph does not run on {shapes}, which the model takes: {error} "
                "Its code may branch on a size. Try an example whose sizes all differ and are 3 or more."
            ) from error
        errors.append(agreement.distance(expected, [torch.as_tensor(array) for array in actual]))
        if not errors[-1] <= agreement.tolerance(flat):
            raise TidnormError(
                f"ONNX Runtime differs from PyTorch by {errors[-1]:.1e} on {shapes}, so nothing was written. "
                "The model's code may branch on a size or on its data."
            )
    outputs = [node.name for node in session.get_outputs()]
    return ExportReport(inputs, outputs, operators, max(errors), len(errors))


def _resized(example: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """The example, then versions in which all axes of one size are cut or lengthened together."""
    yield example
    for size in sorted({size for tensor in example.values() for size in tensor.shape} - {0, 1}):
        # Other batches of one must work; a sequence of one may well be a special case in the model.
        single = [1] if all(tensor.shape[:1] == (size,) for tensor in example.values()) else []
        for wanted in (*single, size + 3):
            yield {name: _resize(tensor, size, wanted) for name, tensor in example.items()}


def _resize(tensor: Tensor, size: int, wanted: int) -> Tensor:
    for axis in (axis for axis in range(tensor.ndim) if tensor.shape[axis] == size):
        tensor = tensor.index_select(axis, torch.arange(wanted, device=tensor.device) % size)
    return tensor
