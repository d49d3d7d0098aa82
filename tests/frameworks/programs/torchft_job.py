"""Each rank is a replica group of torchft. Run it only in a network namespace of its own:
torchft's manager and its checkpoint server listen on every address."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

STEPS = 6
LOOPBACK = "127.0.0.1"
LIGHTHOUSE = f"{LOOPBACK}:29510"

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
folder = Path(sys.argv[1])
if rank == 0:
    lighthouse = LighthouseServer(bind=LIGHTHOUSE, min_replicas=world, join_timeout_ms=100)
store = dist.TCPStore(LOOPBACK, 29600 + rank, is_master=True, wait_for_workers=False)

# The replicas start from different weights, so one must fetch the other's.
torch.manual_seed(rank)
model = torch.nn.Linear(4, 1)
sgd = torch.optim.SGD(model.parameters(), lr=0.1)
manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=30)),
    load_state_dict=model.load_state_dict,
    state_dict=model.state_dict,
    min_replica_size=world,
    use_async_quorum=False,
    rank=0,
    world_size=1,
    store_addr=LOOPBACK,
    store_port=store.port,
    lighthouse_addr=f"http://{LIGHTHOUSE}",
    replica_id=f"replica_{rank}",
    hostname=LOOPBACK,
)
ddp = torchft.DistributedDataParallel(manager, model)
optimizer = torchft.Optimizer(manager, sgd)

inputs = torch.randn(8, 4)
losses, attempts = [], 0
while (step := manager.current_step()) < STEPS:
    attempts += 1
    optimizer.zero_grad()
    loss = (ddp(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    if manager.current_step() > step:
        losses.append(loss.item())

record = {"losses": losses, "weights": model.weight.tolist(), "attempts": attempts}
(folder / f"rank{rank}.json").write_text(json.dumps(record))
manager.shutdown()
