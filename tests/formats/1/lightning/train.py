"""Format 1 stopped this, and wrote the autosave beside it. That holds a digest of this text."""

import os
import signal
import time

import lightning
import torch


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def training_step(self, batch, _):
        print("step", self.global_step)
        if "STOP" in os.environ:
            time.sleep(1.1 * (self.global_step < 12))
            if self.global_step == 8:
                os.kill(os.getppid(), signal.SIGTERM)
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
net, loader = Net(), torch.utils.data.DataLoader(torch.randn(14, 4), 2, shuffle=True)
trainer = lightning.Trainer(max_epochs=3, logger=False, enable_progress_bar=False, enable_checkpointing=False)
trainer.fit(net, loader)
print("weights", net.layers[1].weight.tolist())
