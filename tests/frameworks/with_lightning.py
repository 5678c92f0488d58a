"""Lightning, resuming from last.ckpt."""

import sys

import crash  # noqa: F401
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def on_train_start(self):
        print(f"starting after {self.global_step} steps")

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


saver = ModelCheckpoint(sys.argv[1], save_top_k=-1, save_last=True)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, callbacks=[saver], logger=False, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 16), batch_size=4), ckpt_path="last")
print(f"finished after {trainer.global_step} steps")
