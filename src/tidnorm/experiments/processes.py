"""The device and the processes that Accelerate finds: one, or several under torchrun or accelerate launch."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list, gather_object

from tidnorm.errors import TidnormError
from tidnorm.experiments.settings import Settings

T = TypeVar("T")


def start(settings: Settings) -> tuple[Accelerator, torch.device]:
    on_gpu = settings.device == "auto" and torch.cuda.is_available()
    accelerator = Accelerator(
        # Without `cpu`, launched processes that have no GPU would each train alone.
        cpu=not on_gpu and int(os.environ.get("WORLD_SIZE", "1")) > 1,
        device_placement=False,
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )
    return accelerator, accelerator.device if on_gpu else torch.device("cpu")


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
