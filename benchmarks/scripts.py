"""`dryrank run` from start to exit, beside torchrun on Gloo and beside a script's own imports."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from common.rows import Row, against, medians, report

PROGRAMS = Path(__file__).parent / "programs"
DRYRANK = "dryrank", "run"
TORCHRUN = "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"


def launch(launcher, world, script, *arguments):
    command = [sys.executable, "-m", *launcher, f"--nproc-per-node={world}", PROGRAMS / script]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("total")) == (0, world), done.stderr


def training():
    for world in (2, 4):
        ways = (partial(launch, each, world, "ddp_training.py") for each in (DRYRANK, TORCHRUN))
        own, real = medians(1, *ways)
        what = f"DDP on {world} ranks, {against(own, real)}: times as fast as torchrun"
        yield Row(what, real / own, least=1)


def small_training():
    ways = (partial(launch, each, 4, "ddp_training.py", "--small") for each in (DRYRANK, TORCHRUN))
    own, real = medians(3, *ways)
    what = f"A small DDP script, {against(own, real)}: times as fast as torchrun"
    yield Row(what, real / own, least=1.8)


def tiny_script():
    imports = [sys.executable, "-c", "import torch, torch.distributed"]
    own, bare = medians(
        5, partial(launch, DRYRANK, 4, "tiny.py"), partial(subprocess.check_call, imports)
    )
    what = f"A tiny script on 4 ranks, {against(own, bare)}: seconds more than its imports"
    yield Row(what, own - bare, most=1)


if __name__ == "__main__":
    report(training, small_training, tiny_script)
