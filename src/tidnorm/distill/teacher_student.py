"""The teacher and the student as working copies, and what one pass through either of them shows."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tidnorm._core.batches import Batch, call
from tidnorm._core.errors import InputError
from tidnorm._core.huggingface import models as huggingface
from tidnorm._core.internals import has_cpu_bf16
from tidnorm._core.isolation import copy_of, override
from tidnorm._core.models import device_of
from tidnorm.convert.install import install, replacement
from tidnorm.distill.affine import ChannelAffine
from tidnorm.distill.linear import is_linear, matrix, untied_modules
from tidnorm.distill.outputs import Reader, named_outputs
from tidnorm.layers import MaskedBatchNorm
from tidnorm.layers.recognise import TokenNorm
from tidnorm.masks import MaskFunction

_NARROWEST_FOR_BF16 = 192
_SMALLEST_VOCABULARY = 8192
_LONGEST_FOR_PLAIN_ATTENTION = 1024  # It keeps every score for the backward pass.


class NormCall(NamedTuple):
    name: str
    x: Tensor
    y: Tensor
    mask: Tensor | None


@dataclass
class Trace:
    """`features` is what the head read, and `logits` what it gave. A pass may be cut short before either."""

    norms: list[NormCall] = field(default_factory=list)
    features: Tensor | None = None
    logits: Tensor | None = None
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def matched(self) -> list[Tensor]:
        """What all that the user reads follows from."""
        return list(self.outputs.values()) if self.features is None else [self.features]

    @property
    def tokens(self) -> int:
        """Padding included. Norms over heads have more axes, and do not count."""
        axes = min((call.x.ndim for call in self.norms if call.x.ndim > 2), default=2)
        return max(call.x.shape[:-1].numel() for call in self.norms if call.x.ndim <= axes)

    def mask_for(self, tensor: Tensor, name: str = "") -> Tensor | None:
        """An output's real rows: those of the last norm with its tokens, or for an encoder's the first."""
        calls = self.norms if name.startswith("encoder") else reversed(self.norms)
        return next((call.mask for call in calls if call.x.shape[:-1] == tensor.shape[:-1]), None)


class _EnoughError(Exception):
    """Ends a forward pass early."""


class TeacherStudent:
    """Copies of a model in float32 and eval mode. The student's norms are stand-ins."""

    def __init__(
        self,
        model: nn.Module,
        norms: Mapping[str, TokenNorm],
        example: Batch,
        mask: MaskFunction | None = None,
        read: Reader = named_outputs,
    ) -> None:
        self.device, self.read = device_of(model), read
        self.teacher = copy_of(model).float().requires_grad_(False)
        huggingface.fuse_activations(self.teacher)
        huggingface.switch_off_cache(self.teacher)
        self.student = copy.deepcopy(self.teacher)
        self.stand_ins = {
            name: ChannelAffine(self.student.get_submodule(name), norm, self.device)
            for name, norm in norms.items()
        }
        install(self.student, self.stand_ins, mask)
        self.router = next(iter(self.stand_ins.values())).mask_source.routing
        for name, stand_in in self.stand_ins.items():
            stand_in.train()  # Only in training is a norm told its mask.
            stand_in.observer = partial(self._saw_norm, name)
            self.teacher.get_submodule(name).register_forward_hook(partial(self._saw_teacher_norm, name))
        self._trace, self._recording = Trace(), True
        self.bf16 = (
            _has_fast_bf16(self.device) and max(n.width for n in norms.values()) >= _NARROWEST_FOR_BF16
        )
        self.dtype = torch.bfloat16 if self.bf16 else torch.float32
        self.head_name, rows = self._inspect_output(example)
        self.head = self.teacher.get_submodule(self.head_name) if self.head_name else None
        self.has_vocabulary = self.head is not None and len(matrix(self.head)) >= _SMALLEST_VOCABULARY
        self.pools = rows < self._trace.tokens and not self.has_vocabulary  # One output for many tokens.
        for side in (self.teacher, self.student) if self.head_name else ():
            side.get_submodule(self.head_name).register_forward_pre_hook(self._saw_features)
            side.get_submodule(self.head_name).register_forward_hook(self._saw_logits)
        self.untied = {name: m for name, m in untied_modules(self.student).items() if name != self.head_name}
        for name, module in self.untied.items():
            if self.bf16 and is_linear(module):  # Or autocast would copy it at every step.
                weight: Any = self.teacher.get_submodule(name).weight
                weight.data = weight.data.bfloat16()

    def autocast(self) -> torch.autocast:
        # The refit changes weights between the passes.
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False)

    def teach(self, batch: Batch) -> Trace:
        with torch.no_grad(), self.autocast():
            return self.run(self.teacher, batch)

    def study(self, batch: Batch) -> Trace:
        slow_backward = self.bf16 and self.device.type == "cpu" and torch.is_grad_enabled()
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        fits = ids is None or ids.shape[-1] <= _LONGEST_FOR_PLAIN_ATTENTION
        with self.autocast(), _plain_attention() if slow_backward and fits else nullcontext():
            return self.run(self.student, batch)

    def run(self, side: nn.Module, batch: Batch) -> Trace:
        trace = self._trace = Trace()
        with suppress(_EnoughError):
            trace.outputs = self.read(call(side, batch, torch.float32), batch)
        self._trace = Trace()
        return trace

    def channels_last(self, name: str, x: Tensor) -> Tensor:
        return x.movedim(1, -1) if self.stand_ins[name].channels_first else x

    @contextmanager
    def all_kept(self) -> Iterator[None]:
        """The new student is then the teacher, with masks, and with gradients from its first norm on."""
        with ExitStack() as stack:
            for stand_in in self.stand_ins.values():
                override(stack, stand_in, "kept", True)
                stack.callback(stand_in.teacher_bias.requires_grad_().requires_grad_, False)
            yield

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """A trace would keep the activations of every depth."""
        with ExitStack() as stack:
            override(stack, self, "_recording", False)
            yield

    @torch.no_grad()
    def result(self, model: nn.Module) -> nn.Module:
        """A copy of `model` with the student's weights, and frozen batch norms in place of its norms."""
        result = copy_of(model)
        learned = dict(self.student.named_parameters())
        for name, parameter in result.named_parameters():
            if name in learned:
                parameter.copy_(learned[name])
        layers = {}
        for name, stand_in in self.stand_ins.items():
            if not stand_in.kept:
                layers[name] = replacement(
                    result.get_submodule(name), "bn", clamp=stand_in.bounds is not None
                )
                stand_in.copy_into(cast(MaskedBatchNorm, layers[name]))
        install(result, layers)
        return result.eval()

    def _saw_teacher_norm(self, name: str, _: nn.Module, args: tuple[Tensor], y: Tensor) -> None:
        y = self.channels_last(name, y)
        self._saw_norm(name, y, y, None)  # Only the shape of its input is needed, and memory is dear.

    def _saw_norm(self, name: str, x: Tensor, y: Tensor, mask: Tensor | None) -> None:
        if self._recording:
            self._trace.norms.append(NormCall(name, x, y, mask))

    def _saw_features(self, _: nn.Module, args: tuple[Tensor]) -> None:
        self._trace.features = args[0]
        if self.has_vocabulary:  # The logits would cost as much as all the rest.
            raise _EnoughError

    def _saw_logits(self, _: nn.Module, __: tuple[Tensor], logits: Tensor) -> None:
        self._trace.logits = logits

    def _inspect_output(self, example: Batch) -> tuple[str, int]:
        """The linear layer that gives the output, if any, and the rows of that output."""
        last: dict[str, Any] = {}
        with ExitStack() as hooks:
            for name, module in self.teacher.named_modules():
                if is_linear(module):
                    hook = partial(lambda name, _, __, output: last.update(name=name, output=output), name)
                    hooks.enter_context(module.register_forward_hook(hook))
            with torch.no_grad():
                outputs = self.read(call(self.teacher, example, torch.float32), example)
        if not self._trace.norms:
            raise InputError(
                "The model called none of its norms on these batches. Pass batches that it uses."
            )
        first = next(iter(outputs.values()))
        rows, self.last_linear = first.shape[:-1].numel(), last.get("name", "")
        if not last or last["output"].shape != first.shape:
            return "", rows
        # Some models add a bias to the logits, scale them or cap them. A residual sum is no head.
        alone = len(outputs) == 1 and torch.equal(last["output"], first)
        return last["name"] if alone or first.shape[-1] >= _SMALLEST_VOCABULARY else "", rows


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
