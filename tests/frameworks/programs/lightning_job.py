"""Trains for two epochs with Lightning, then resumes from the checkpoint for a third.

Usage: lightning_job.py ddp|fsdp cpu|cuda FOLDER
"""

import json
import os
import sys

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, TensorDataset


class FsdpOnCpus(FSDPStrategy):
    """Lightning's own insists on GPUs."""

    def __init__(self, **options):
        # On CPUs, offloading a full state dict is a segfault in torch itself.
        super().__init__(state_dict_type="sharded", **options)

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Classifier(lightning.LightningModule):
    def __init__(self, record):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.area = torchmetrics.AUROC("multiclass", num_classes=3)  # gathers lists of any length
        self.record = record

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        self.record["losses"].append(loss.item())
        self.record["device"] = str(loss.device)
        return loss

    def validation_step(self, batch):
        for metric in (self.accuracy, self.area):
            metric.update(self.layers(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        for metric in (self.accuracy, self.area):
            self.record["metrics"].append(metric.compute().item())
            metric.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def fit(strategy, device, folder, record, epochs, resume=None):
    lightning.seed_everything(len(record["losses"]), workers=True, verbose=False)
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(1))
    data = TensorDataset(inputs, inputs[:, :3].argmax(1))
    if strategy == "fsdp":
        strategy = (FSDPStrategy if device == "cuda" else FsdpOnCpus)(auto_wrap_policy={nn.Linear})
    trainer = lightning.Trainer(
        accelerator=device,
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=strategy,
        max_epochs=epochs,
        default_root_dir=folder,
        callbacks=[ModelCheckpoint(folder, save_last=True)],
        log_every_n_steps=1,
    )
    loaders = [DataLoader(data, 8, shuffle, num_workers=2) for shuffle in (True, False)]
    trainer.fit(Classifier(record), *loaders, ckpt_path=resume)
    record.update(steps=trainer.global_step, backend=torch.distributed.get_backend())


if __name__ == "__main__":
    strategy, device, folder = sys.argv[1:]
    record = {"losses": [], "metrics": []}
    fit(strategy, device, folder, record, epochs=2)
    fit(strategy, device, folder, record, epochs=3, resume=f"{folder}/last.ckpt")
    with open(f"{folder}/rank{os.environ['RANK']}.json", "w") as file:
        json.dump(record, file)
