"""The teacher and the student as working copies, and what one pass through either of them shows."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tidnorm._core import outputs
from tidnorm._core.batches import Batch, call
from tidnorm._core.errors import InputError
from tidnorm._core.huggingface.models import fuse_activations
from tidnorm._core.internals import has_cpu_bf16
from tidnorm._core.isolation import copy_of
from tidnorm._core.models import device_of
from tidnorm.convert.install import install, replacement
from tidnorm.distill.affine import ChannelAffine
from tidnorm.distill.linear import is_linear, matrix, untied_modules
from tidnorm.layers import MaskedBatchNorm
from tidnorm.layers.recognise import TokenNorm
from tidnorm.masks import MaskFunction

_NARROWEST_FOR_BF16 = 256
_SMALLEST_VOCABULARY = 8192


class NormCall(NamedTuple):
    name: str
    x: Tensor
    y: Tensor
    mask: Tensor | None


@dataclass
class Trace:
    """`features` is what the head read. `output` is None if the pass was cut short."""

    norms: list[NormCall] = field(default_factory=list)
    features: Tensor | None = None
    output: Tensor | None = None

    @property
    def tokens(self) -> int:
        """Padding included. Norms over heads have more axes, and do not count."""
        axes = min((call.x.ndim for call in self.norms if call.x.ndim > 2), default=2)
        return max(call.x.shape[:-1].numel() for call in self.norms if call.x.ndim <= axes)

    def mask_for(self, tensor: Tensor) -> Tensor | None:
        """The real rows of an output, which follow those of the last norm."""
        mask = self.norms[-1].mask
        return mask if mask is not None and mask.shape == tensor.shape[:-1] else None


class _EnoughError(Exception):
    """Ends a forward pass early."""


class TeacherStudent:
    """Copies of a model in float32 and eval mode. The student's norms are stand-ins."""

    def __init__(
        self, model: nn.Module, norms: Mapping[str, TokenNorm], example: Batch, mask: MaskFunction | None
    ) -> None:
        self.device = device_of(model)
        self.teacher = copy_of(model).float().requires_grad_(False)
        fuse_activations(self.teacher)
        self.student = copy.deepcopy(self.teacher)
        self.stand_ins = {
            name: ChannelAffine(self.student.get_submodule(name), norm, self.device)
            for name, norm in norms.items()
        }
        install(self.student, self.stand_ins, mask)
        for name, stand_in in self.stand_ins.items():
            stand_in.train()  # Only in training is a norm told its mask.
            stand_in.observer = partial(self._saw_norm, name)
            self.teacher.get_submodule(name).register_forward_hook(partial(self._saw_teacher_norm, name))
        self._trace, self._until = Trace(), ""
        self.bf16 = (
            _has_fast_bf16(self.device) and max(n.width for n in norms.values()) >= _NARROWEST_FOR_BF16
        )
        self.dtype = torch.bfloat16 if self.bf16 else torch.float32
        self.head_name, named_logits, rows = self._inspect_output(example)
        self.head = self.teacher.get_submodule(self.head_name) if self.head_name else None
        self.has_vocabulary = self.head is not None and len(matrix(self.head)) >= _SMALLEST_VOCABULARY
        self.pools = rows < self._trace.tokens and not self.has_vocabulary  # One output for many tokens.
        self.gives_logits = named_logits or self.has_vocabulary
        for side in (self.teacher, self.student) if self.head_name else ():
            side.get_submodule(self.head_name).register_forward_pre_hook(self._saw_features)
        self.untied = {name: m for name, m in untied_modules(self.student).items() if name != self.head_name}
        for name, module in self.untied.items():
            if self.bf16 and is_linear(module):  # Or autocast would copy it at every step.
                weight: Any = self.teacher.get_submodule(name).weight
                weight.data = weight.data.bfloat16()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def teach(self, batch: Batch) -> Trace:
        with torch.no_grad(), self.autocast():
            return self._run(self.teacher, batch, "")

    def study(self, batch: Batch, until: str = "") -> Trace:
        """Run the student, up to the norm named `until`."""
        slow_backward = self.bf16 and self.device.type == "cpu" and torch.is_grad_enabled()
        with self.autocast(), _plain_attention() if slow_backward else nullcontext():
            return self._run(self.student, batch, until)

    @torch.no_grad()
    def result(self, model: nn.Module) -> nn.Module:
        """A copy of `model` with the student's weights, and frozen batch norms in place of its norms."""
        result = copy_of(model)
        learned = dict(self.student.named_parameters())
        for name, parameter in result.named_parameters():
            if name in learned:
                parameter.copy_(learned[name])
        layers = {name: replacement(result.get_submodule(name), "bn") for name in self.stand_ins}
        for name, layer in layers.items():
            assert isinstance(layer, MaskedBatchNorm)
            self.stand_ins[name].copy_into(layer)
        install(result, layers)
        return result

    def _run(self, side: nn.Module, batch: Batch, until: str) -> Trace:
        trace = self._trace = Trace()
        self._until = until
        with suppress(_EnoughError):
            trace.output = matched_output(call(side, batch, torch.float32))
        return trace

    def _saw_teacher_norm(self, name: str, _: nn.Module, args: tuple[Tensor], y: Tensor) -> None:
        self._saw_norm(name, args[0], y, None)

    def _saw_norm(self, name: str, x: Tensor, y: Tensor, mask: Tensor | None) -> None:
        self._trace.norms.append(NormCall(name, x, y, mask))
        if name == self._until:
            raise _EnoughError

    def _saw_features(self, _: nn.Module, args: tuple[Tensor]) -> None:
        self._trace.features = args[0]
        if self.has_vocabulary:  # The logits would cost as much as all the rest.
            raise _EnoughError

    def _inspect_output(self, example: Batch) -> tuple[str, bool, int]:
        """The linear layer that gives the output, if any, whether that is called logits, and its rows."""
        last: dict[str, Any] = {}
        with ExitStack() as hooks:
            for name, module in self.teacher.named_modules():
                if is_linear(module):
                    hook = partial(lambda name, _, __, output: last.update(name=name, output=output), name)
                    hooks.enter_context(module.register_forward_hook(hook))
            with torch.no_grad():
                returned = call(self.teacher, example, torch.float32)
        output, named_logits = matched_output(returned), outputs.field(returned, "logits") is not None
        if not self._trace.norms:
            raise InputError(
                "The model called none of its norms on these batches. Pass batches that it uses."
            )
        rows = output.shape[:-1].numel()
        if not last or last["output"].shape != output.shape:
            return "", named_logits, rows
        # Some models add a bias to the logits, scale them or cap them. A residual sum is no head.
        wide = output.shape[-1] >= _SMALLEST_VOCABULARY
        return last["name"] if wide or torch.equal(last["output"], output) else "", named_logits, rows


def matched_output(output: Any) -> Tensor:
    """What the student has to match, with at least two axes."""
    way_out = "Pass batches without labels, or wrap the model so that it returns its logits or features."
    if not (tensor := outputs.main_output(output, way_out)).ndim:
        raise InputError(f"The model returned only a loss, so there is nothing to match. {way_out}")
    return tensor if tensor.ndim > 1 else tensor[:, None]


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and has_cpu_bf16()


@contextmanager
def _plain_attention() -> Iterator[None]:
    """On the CPU, the fused kernel's bf16 backward pass is several times slower than matrix products."""
    allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # Despite its name, it holds for the CPU.
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(allowed)
