"""Which scripts count as starting their own ranks."""

import pytest

import dryrank
from dryrank.inputs.spawn_detection import starts_its_own_ranks
from emulator.model.job import Script

IMPORTS = "import os, torch.distributed as dist, torch.multiprocessing as mp\n"
JOINS = "def work(rank):\n    dist.init_process_group('gloo', rank=rank, world_size=2)\n"

# Each with the answers when no number of ranks is asked for, and when several are.
SOURCES = {
    "spawn": ("if __name__ == '__main__':\n    mp.spawn(work)", True, True),
    "processes that are given ranks": (f"{JOINS}mp.Process(target=work).start()", True, True),
    "ranks by variable": ("os.environ['RANK'] = r\nos.environ['RANK']\nmp.Process()", True, True),
    "a subclass": (f"{JOINS}class Worker(mp.Process): pass", True, True),
    "a helper": ("dist.init_process_group('gloo')\nmp.Process(target=load).start()", False, False),
    "a helper under torchrun": (
        f"{JOINS}work(int(os.environ['RANK']))\nmp.Process()",
        False,
        False,
    ),
    "either way": ("work(0) if 'RANK' in os.environ else mp.spawn(work)", True, False),
    "on request": ("if args.spawn:\n    mp.spawn(work)", True, False),
    "in a module beside it": ("import launching\nlaunching.go()", True, False),
    "a helper, where the group knows the rank": (
        "dist.init_process_group('gloo')\nrank = dist.get_rank()\nmp.Process(target=load)",
        False,
        False,
    ),
    "another library's process": (f"{JOINS}import psutil\npsutil.Process()", False, False),
    "another library's spawn": ("numpy.random.SeedSequence(1).spawn(4)", False, False),
    "under another name": ("from torch.multiprocessing import spawn as go\ngo(work)", True, True),
    "by its full name": ("import torch\ntorch.multiprocessing.spawn(work)", True, True),
    "through a context": (f"{JOINS}mp.get_context('spawn').Process(target=work)", True, True),
    "a pool": (f"{JOINS}mp.Pool(2).map(work, [0, 1])", True, False),
    "a launcher that it does not use": ("import launching\nos.environ['RANK']", False, False),
    "either way, by variable": (
        "def go():\n    os.environ['RANK'] = r\n    mp.spawn(work)\n'RANK' in os.environ or go()",
        True,
        False,
    ),
    "in a module of its package": ("from . import launching\nlaunching.go()", True, False),
    "only in words": ("'mp.spawn(work)'  # mp.spawn(work)", False, False),
}


@pytest.mark.parametrize(("source", "alone", "among_several"), SOURCES.values(), ids=SOURCES)
def test_from_the_source(script, source, alone, among_several):
    script(f"{IMPORTS}def go():\n    mp.spawn(print)", "launching.py")
    found = Script(script(IMPORTS + source))
    assert [starts_its_own_ranks(found, world) for world in (1, 4)] == [alone, among_several]


def test_a_function_cannot_be_said_to_spawn():
    with pytest.raises(dryrank.InputError, match="only a script can spawn"):
        dryrank.run(print, spawns=True)


def test_hardware_mode_says_that_it_cannot_follow(script):
    with pytest.raises(dryrank.MachineError, match="starts itself"):
        dryrank.run(script(f"{IMPORTS}mp.spawn(print)"), hardware=True)
