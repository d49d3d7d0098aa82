"""A small job that writes each step's checkpoint in the background, and resumes from the latest."""

import argparse
import os
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--folder", type=Path, default=os.environ.get("DRYRANK_SCRATCH", "."))
parser.add_argument("--any-folder", action="store_true", help="resume from unfinished saves too")
options = parser.parse_args()


def saved_steps():
    """A save makes its folder first, and writes .metadata once every rank's shard is there."""
    folders = options.folder.glob("step-*")
    usable = [it for it in folders if options.any_folder or (it / ".metadata").exists()]
    return [int(folder.name.removeprefix("step-")) for folder in usable]


# torchrun's store outlives a restart, so each attempt needs keys of its own.
store, rank, world = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
saving = dist.new_group(backend="gloo")  # the saving thread's calls must not mix with training's

weights = zeros(2 * world, device_mesh=init_device_mesh("cpu", (world,)), placements=[Shard(0)])
if done := max(saved_steps(), default=0):
    dcp.load({"weights": weights}, checkpoint_id=options.folder / f"step-{done}")

print(f"rank {rank} starts after step {done}")
pending = None
for step in range(done + 1, options.steps + 1):
    total = weights.to_local().sum() + step
    dist.all_reduce(total)
    weights.to_local().add_(total * (rank + 1))
    if pending is not None:
        pending.result()
    folder = options.folder / f"step-{step}"
    pending = dcp.async_save({"weights": weights}, checkpoint_id=folder, process_group=saving)
if pending is not None:
    pending.result()
print("weights:", *weights.full_tensor().tolist())
dist.destroy_process_group()
