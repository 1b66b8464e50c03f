import pytest
import torch
from support.conversion import layers_of, loss_of
from support.families import FAMILIES

import tidnorm

lightning = pytest.importorskip("lightning")

from tidnorm.integrations.lightning import TidnormCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
FAMILY = FAMILIES["hand_written"]


class Task(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.network = FAMILY.build(seed)

    def training_step(self, batch):
        return loss_of(FAMILY.real_output(self.network(**batch), batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def fit(folder, seed=0, resume=None):
    task = tidnorm.convert(Task(seed), total_steps=None)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=5,
        accumulate_grad_batches=2,
        log_every_n_steps=1,
        callbacks=[TidnormCallback(), saver],
        logger=lightning.pytorch.loggers.CSVLogger(folder, version=0),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = torch.utils.data.DataLoader([FAMILY.batch(seed=seed) for seed in range(3)], batch_size=None)
    trainer.fit(task, batches, ckpt_path=resume)
    return task


def test_the_callback_schedules_logs_and_resumes(tmp_path):
    task = fit(tmp_path)
    assert {(layer.total_steps, layer.frozen, layer.passes) for layer in layers_of(task).values()} == {
        (10, True, 12)
    }
    assert task.network.norm.mask_source.about == "attention_mask of network"
    header, *rows = (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().split()
    assert header == "mean_tid,step,var_tid" and len(rows) >= 8
    resumed = fit(tmp_path / "again", seed=1, resume=tmp_path / "epoch=1.ckpt")
    torch.testing.assert_close(resumed.state_dict(), task.state_dict(), rtol=0, atol=0)
