"""Training converted models with Lightning."""

import math
from typing import TYPE_CHECKING, Any

from tidnorm._core.errors import import_extra
from tidnorm.integrations.run import Run

if TYPE_CHECKING:
    import lightning
else:
    lightning = import_extra("lightning", "lightning")


class TidnormCallback(lightning.Callback):
    """Gives the layers the run's length, accumulation and ranks, and logs their TID."""

    def __init__(self) -> None:
        self._run: Run | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        steps = trainer.estimated_stepping_batches
        known = int(steps) if 0 < steps < math.inf else None
        self._run = Run(
            module, steps=known, accumulation=trainer.accumulate_grad_batches, ranks=trainer.world_size
        )

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        # With manual optimization the step count may include several optimizers' steps.
        if self._run is not None and module.automatic_optimization:
            self._run.begin_step(trainer.global_step)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        every = trainer.log_every_n_steps * trainer.accumulate_grad_batches
        due = every and ((trainer.fit_loop.total_batch_idx + 1) % every == 0 or trainer.is_last_batch)
        if self._run is not None and due and (tid := self._run.tid(trainer.global_step)):
            module.log_dict(tid, logger=False)
            for logger in trainer.loggers:
                logger.log_metrics(tid, step=trainer.global_step)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.teardown(trainer, module, "fit")
