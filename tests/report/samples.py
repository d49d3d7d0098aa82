"""Small runs that between them have all that a page can show."""

import functools
import json
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import dryrank
from dryrank.report.reading import from_dict
from emulator.model.trace.rank_events import GpuWork
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current
from tests.running import run, scenario

STORED = Path(__file__).parent / "stored/format_1.json"
LAST_RELEASE = Path(__file__).parent / "stored/with_text_only.json"
HOSTILE = "</script><img src=x onerror=alert(1)><!-- \x1b[2J \u202e \udc80 &amp;"


def loop(rank):
    for _ in range(3):
        dist.all_reduce(torch.ones(4, 2))


def receive_first(rank):
    dist.recv(torch.ones(1), (rank + 1) % 3)


def exchange(rank):
    works = [dist.all_reduce(torch.ones(size), async_op=True) for size in (900, 9, 90)]
    for _ in range(2):
        (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank)
    for work in works:
        work.wait()


def raise_markup(rank):
    dist.barrier()
    if rank == 1:
        raise ValueError(HOSTILE)
    dist.barrier()


def computing(rank, steps=3):
    """Reports a millisecond of work before each collective, and half of one on a second stream."""
    own = current()
    for _ in range(steps):
        own.record(GpuWork(rank, "default stream", own.now, own.now + 10**6, 40, capture_site()))
        time.sleep(0.001)
        own.record(GpuWork(rank, "stream 1", own.now - 500_000, own.now, 1, capture_site()))
        dist.all_reduce(torch.ones(2**16))


def stall(rank, nth=3):
    return [{"stall": {"rank": rank, "before": "all_reduce", "nth": nth}}]


_RUNS = {
    "stall": lambda: run(loop, 4, faults=stall(2)),
    "crowd": lambda: run(loop, 24, faults=stall(13)),
    "cycle": lambda: run(receive_first, 3),
    "exchange": lambda: run(exchange, 2),
    "compute": lambda: run(computing, 2),
    "markup": lambda: run(raise_markup, 2),
    "queued": lambda: run_ahead(),
    "imported": lambda: without_a_dump(),
    "restart": lambda: run(
        loop, 2, max_restarts=1, faults=["crash: {rank: 1, before: all_reduce, nth: 2}"]
    ),
}
NAMES = list(_RUNS)


def run_ahead():
    return scenario("""
        world: 3
        backend: nccl
        steps:
          - repeat: 4
            steps: [all_reduce: {shape: [8], async_op: true}, compute: 1ms]
          - wait
        faults: [stall: {rank: 1, before: all_reduce, nth: 2}]
    """)


def without_a_dump():
    with tempfile.TemporaryDirectory() as folder:
        result("stall").save_dumps(folder)
        next(Path(folder).glob("*2*")).unlink()
        return dryrank.import_dumps(folder)


@functools.cache
def result(name):
    return _RUNS[name]()


@functools.cache
def _text(name):
    return STORED.read_text() if name == "stored" else json.dumps(result(name).to_dict())


def data(name):
    return json.loads(_text(name))


def file(name):
    return from_dict(data(name))
