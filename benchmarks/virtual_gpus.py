"""A training step of a small transformer on a virtual GPU, beside the same step on CPU tensors."""

import argparse
import statistics
import sys
import time

import torch
from torch import nn

import dryrank

WIDTH, LAYERS, HEADS = 256, 4, 4
WORDS, LENGTH = 1000, 64
STEPS_PER_ROUND = 5
TARGET = 1.5


def train(rank, device, batch):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
    layers = nn.TransformerEncoder(layer, LAYERS)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), layers, nn.Linear(WIDTH, WORDS)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    times = []
    for _ in range(1 + STEPS_PER_ROUND):
        start = time.thread_time()  # the rank's other clocks are virtual
        words = torch.randint(WORDS, (batch, LENGTH)).to(device)
        loss = nn.functional.cross_entropy(model(words).flatten(0, 1), words.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.thread_time() - start)
    return times[1:]  # the first makes the optimizer's state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batch", type=int, default=8)
    options = parser.parse_args()
    rounds = options.rounds

    # The two take turns, so that a busy spell of the machine hits both alike.
    times = {"cpu": [], "cuda": []}
    for _ in range(rounds):
        for device, measured in times.items():
            gpus = int(device == "cuda")
            args = device, options.batch
            result = dryrank.run(train, 1, "gloo", isolation="thread", args=args, gpus=gpus)
            assert result.outcome == "ok", result
            measured += result.values[0]

    cpu, gpu = map(statistics.median, times.values())
    print(f"torch {torch.__version__}; medians of {rounds * STEPS_PER_ROUND} steps")
    print(f"{'CPU tensors':14}{cpu * 1000:9.1f} ms")
    print(f"{'virtual GPU':14}{gpu * 1000:9.1f} ms{gpu / cpu:7.2f} times as long (target {TARGET})")
    return int(gpu / cpu > TARGET)


if __name__ == "__main__":
    sys.exit(main())
