"""The device and the processes that Accelerate finds: one, or several under torchrun or accelerate launch."""

from collections.abc import Callable
from typing import TypeVar

import torch
from accelerate import Accelerator, AutocastKwargs, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import broadcast_object_list, gather_object

from tidnorm._core.errors import InputError, TidnormError
from tidnorm.experiments.settings import Settings

T = TypeVar("T")


def start(settings: Settings) -> Accelerator:
    on_gpu = settings.device == "auto" and torch.cuda.is_available()
    if settings.precision == "fp16" and not on_gpu:
        raise InputError("precision fp16 needs a GPU. Choose fp32 or bf16.")
    # Accelerate keeps one device and precision for the process, and each run has its own.
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    return Accelerator(
        cpu=not on_gpu,
        mixed_precision="no" if settings.precision == "fp32" else settings.precision,
        dynamo_backend="no",
        kwargs_handlers=[
            DistributedDataParallelKwargs(broadcast_buffers=False),
            AutocastKwargs(cache_enabled=False),  # Cast weights must not outlive a CUDA graph's capture.
        ],
    )


def on_main(accelerator: Accelerator, work: Callable[[], T]) -> T:
    """Do `work` in the main process, the only one that touches files. All get its result or its error."""
    if accelerator.num_processes == 1:
        return work()
    outcome: list = [None]
    if accelerator.is_main_process:
        try:
            outcome = [work()]
        except TidnormError as error:
            outcome = [error]
    (result,) = broadcast_object_list(outcome)
    if isinstance(result, TidnormError):
        raise result
    return result


def all_agree(accelerator: Accelerator, value: str) -> bool:
    return accelerator.num_processes == 1 or len(set(gather_object([value]))) == 1
