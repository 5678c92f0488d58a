"""A Lightning script with dropout, shuffling, accumulation, validation and a scheduler that goes by it."""

import os
import random

import fate
import lightning
import torch
from fate import ORDERS
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader


class Net(lightning.LightningModule):
    scale = 1

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 8))
        self.seen = []

    def configure_model(self):
        if ORDERS.get("kind") == "fsdp":
            torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def on_train_epoch_start(self):
        self.scale = 1 + self.current_epoch
        self.optimizers().param_groups[0]["lr"] *= 2  # which a resumed epoch has had already

    def training_step(self, batch, index):
        if index % 2 == 0:
            fate.at_step(self.global_step + 1)
        loss = (self.layers(batch) - self.scale).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=2)
        self.seen.append(index)
        return loss

    def on_train_epoch_end(self):
        self.layers[1].bias.data += 0.01 * self.trainer.callback_metrics["loss"].detach() + 0.001 * len(self.seen)

    def validation_step(self, batch, _):
        self.log("error", float(self.current_epoch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "error"}}


def jitter(points):
    return torch.stack(points) + 0.1 * torch.randn(8) + 0.1 * random.random()


def train():
    torch.manual_seed(0), random.seed(0)
    world_size = int(os.environ["WORLD_SIZE"])
    net, points = Net(), torch.randn(20 * world_size, 8)
    strategy = lightning.pytorch.strategies.ModelParallelStrategy() if ORDERS.get("kind") == "fsdp" else "auto"
    trainer = lightning.Trainer(
        accelerator="gpu" if ORDERS.get("on_gpu") else "cpu",
        precision=ORDERS.get("precision"),
        devices=world_size,
        strategy=strategy,
        max_epochs=3,
        accumulate_grad_batches=2,
        val_check_interval=0.4,
        default_root_dir="reference" if fate.is_reference else "out",
        logger=ORDERS.get("saves", False) and CSVLogger("out"),
        callbacks=[ModelCheckpoint(monitor="error", save_last=True)] if ORDERS.get("saves") else [],
        enable_checkpointing=ORDERS.get("saves", False),
    )
    loaders = (
        DataLoader(points, batch_size=2, shuffle=True, collate_fn=jitter, **ORDERS.get("loader", {})),
        DataLoader(points[:4]),
    )
    fit = lightning.Trainer.fit
    (fit.__wrapped__ if fate.is_reference else fit)(trainer, net, *loaders, ckpt_path=ORDERS.get("resume"))
    fate.note("best", path=getattr(trainer.checkpoint_callback, "best_model_path", None))
    return [weight.to_local() if isinstance(weight, DTensor) else weight for weight in net.parameters()]


fate.run(train)
