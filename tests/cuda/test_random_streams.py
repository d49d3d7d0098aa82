"""Random programs of streams, events, copies and collectives, against a search of all their orders.

Both ranks run the same program. The search knows nothing of vector clocks: it builds the graph of
what must come before what, and runs every order that the graph allows.
"""

import functools
import random
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from tests.running import run

STREAMS, EVENTS, CELLS = 3, 2, 2
PARTS = [(0,), (1,), (0, 1)]  # the cells of a tensor that a view covers


class Step(NamedTuple):
    kind: str
    stream: int
    other: int  # a stream or an event
    source: tuple[str, tuple[int, ...]]
    target: tuple[str, tuple[int, ...]]


KINDS = {
    "add": 4,
    "upload": 1,
    "download": 1,
    "host_add": 1,
    "all_reduce": 1,
    "start_reduce": 1,
    "wait_work": 1,
    "wait_stream": 4,
    "record": 2,
    "wait_event": 2,
    "sync_stream": 1,
    "sync_event": 1,
    "item": 1,
}


def random_program(seed):
    draw = random.Random(seed)
    steps = []
    for kind in draw.choices(list(KINDS), list(KINDS.values()), k=draw.randint(3, 9)):
        cells = draw.choice(PARTS)
        source, target = draw.sample("ab", 2)
        source = "pinned" if kind in ("upload", "host_add") else source
        target = "pinned" if kind in ("download", "host_add") else target
        streams = draw.randrange(STREAMS), draw.randrange(STREAMS)
        steps.append(Step(kind, *streams, (source, cells), (target, cells)))
    return steps


def execute(rank, steps):
    tensors = {name: torch.ones(CELLS, device=rank) for name in "ab"}
    tensors["pinned"] = torch.ones(CELLS).pin_memory()
    streams = [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(STREAMS - 1))]
    events, works = [torch.cuda.Event() for _ in range(EVENTS)], []
    dist.barrier()
    for step in steps:
        source, target = (tensors[name][at[0] : at[-1] + 1] for name, at in step[3:])
        stream, event = streams[step.stream], events[step.other % EVENTS]
        with stream:
            match step.kind:
                case "add":
                    target.add_(source)
                case "host_add":
                    target.add_(1)
                case "upload" | "download":
                    target.copy_(source, non_blocking=True)
                case "all_reduce":
                    dist.all_reduce(target)
                case "start_reduce":
                    works.append(dist.all_reduce(target, async_op=True))
                case "wait_work" if works:
                    works[-1].wait()
                case "wait_stream":
                    stream.wait_stream(streams[step.other])
                case "record":
                    event.record()
                case "wait_event":
                    stream.wait_event(event)
                case "sync_stream":
                    stream.synchronize()
                case "sync_event":
                    event.synchronize()
                case "item":
                    source[0].item()
    torch.cuda.synchronize()


class Node(NamedTuple):
    after: frozenset[int]
    reads: tuple
    writes: tuple


def graph_of(steps):
    """The last node reads everything, as the program could once it has synchronized."""
    nodes, last, events, work = [], {}, {}, set()

    def cells(part):
        return tuple((part[0], cell) for cell in part[1])

    def add(queue, reads=(), writes=(), also=()):
        after = {*last.get(queue, ()), *last.get("host", ()), *also}
        nodes.append(Node(frozenset(after), reads, writes))
        last[queue] = {len(nodes) - 1}

    def wait(queue, awaited):
        last[queue] = {*last.get(queue, ()), *awaited}

    for kind, stream, other, source, target in steps:
        source, target = cells(source), cells(target)
        match kind:
            case "add":
                add(stream, source + target, target)
            case "host_add":
                add("host", target, target)
            case "upload" | "download":
                add(stream, source, target)
            case "all_reduce":
                add("nccl", target, target, also=last.get(stream, ()))
                wait(stream, last["nccl"])
            case "start_reduce":
                add("nccl", target, target, also=last.get(stream, ()))
                work = last["nccl"]
            case "wait_work":
                wait(stream, work)
            case "wait_stream":
                wait(stream, last.get(other, ()))
            case "record":
                events[other % EVENTS] = last.get(stream, ())
            case "wait_event":
                wait(stream, events.get(other % EVENTS, ()))
            case "sync_stream":
                wait("host", last.get(stream, ()))
            case "sync_event":
                wait("host", events.get(other % EVENTS, ()))
            case "item":
                add(stream, source[:1])
                wait("host", last[stream])
    return nodes


def depends_on_the_order(nodes):
    """A cell's value is the list of the nodes that have written it, so no two values coincide."""

    @functools.cache
    def readings(done, memory):
        if len(done) == len(nodes):
            return {frozenset([("the end", memory)])}
        found, values = set(), dict(memory)
        for index, node in enumerate(nodes):
            if index not in done and node.after <= done:
                seen = index, tuple(values.get(cell, ()) for cell in node.reads)
                changed = values | {cell: (*values.get(cell, ()), index) for cell in node.writes}
                rest = readings(done | {index}, frozenset(changed.items()))
                found |= {each | {seen} for each in rest}
        return found

    return len(readings(frozenset(), frozenset())) > 1


@pytest.mark.parametrize(
    "seeds",
    [range(150), pytest.param(range(150, 3000), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
def test_a_race_is_reported_exactly_when_two_orders_differ(seeds):
    racy = 0
    for seed in seeds:
        steps = random_program(seed)
        result = run(execute, backend="nccl", args=[steps], seed=seed)
        is_racy = depends_on_the_order(graph_of(steps))
        codes = {finding.code for finding in result.findings}
        assert codes == ({"stream-race"} if is_racy else set()), (seed, steps, str(result))
        racy += is_racy
    assert 0.2 < racy / len(seeds) < 0.8
