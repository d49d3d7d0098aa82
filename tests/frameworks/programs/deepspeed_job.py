"""Trains with DeepSpeed's ZeRO, saves a checkpoint and resumes from it.

Usage: deepspeed_job.py STAGE [bug]. With `bug`, only rank 0 saves.
"""

import sys

import deepspeed
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 1))
inputs = torch.randn(48, 8)
engine, _, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.02),
    training_data=torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True)),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {
            "stage": int(sys.argv[1]),
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
        },
    },
)


def train_an_epoch():
    for features, target in loader:
        loss = nn.functional.mse_loss(engine(features.to(engine.device)), target.to(engine.device))
        engine.backward(loss)
        engine.step()
        print("loss", loss.item())


train_an_epoch()
if "bug" not in sys.argv or engine.global_rank == 0:
    engine.save_checkpoint("checkpoints")
train_an_epoch()
engine.load_checkpoint("checkpoints")
train_an_epoch()
deepspeed.comm.destroy_process_group()
