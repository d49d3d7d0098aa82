"""Races between streams, and where the host waits.

A kernel that spins for about a second holds a stream, so a missing wait always reads the old value.
Everything runs once beforehand, since CUDA may synchronise to load a kernel or to allocate.
"""

import time

import torch
import torch.distributed as dist

from tests.gpu.check import Worth, check
from tests.gpu.observing import WRONG_VALUE

CYCLES = 2 * 10**9


def race(world=1):
    """Declares the program with and without its wait. It returns whether rank 0 read right."""

    def declare(program):
        settings = {"world": world, "worth": Worth.HIGH, "needs_a_gpu": True}
        for is_ordered, suffix in ((False, "races"), (True, "is_ordered")):
            name = f"{program.__name__}_{suffix}"
            check(name=name, args=(program, is_ordered), **settings)(run_a_race)
        return program

    return declare


def run_a_race(me, program, is_ordered):
    if me.world > 1:
        me.connect()
    side = torch.cuda.Stream()
    program(me, side, True)
    torch.cuda.synchronize()
    me.meet()
    is_right = program(me, side, is_ordered or me.rank > 0)
    torch.cuda.synchronize()
    me.note(WRONG_VALUE, not is_right)


@race()
def a_side_stream(me, side, is_ordered):
    own = torch.zeros(4, device=me.device)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(CYCLES)
        own.fill_(1)
    if is_ordered:
        torch.cuda.current_stream().wait_stream(side)
    copy = own + 0
    torch.cuda.synchronize()
    return copy.tolist() == [1] * 4


@race()
def a_copy_to_pinned_memory(me, side, is_ordered):
    own, host = torch.ones(4, device=me.device), torch.zeros(4).pin_memory()
    torch.cuda._sleep(CYCLES)
    host.copy_(own, non_blocking=True)
    if is_ordered:
        torch.cuda.current_stream().synchronize()
    return host.tolist() == [1] * 4


@race()
def a_copy_from_pinned_memory(me, side, is_ordered):
    own, host = torch.zeros(4, device=me.device), torch.ones(4).pin_memory()
    torch.cuda._sleep(CYCLES)
    own.copy_(host, non_blocking=True)
    if is_ordered:
        torch.cuda.current_stream().synchronize()
    host.fill_(2)
    return own.tolist() == [1] * 4


@race()
def freed_memory(me, side, is_ordered):
    copy, own = torch.zeros(1024, device=me.device), torch.ones(1024, device=me.device)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(CYCLES)
        copy.copy_(own)
    if is_ordered:
        own.record_stream(side)
    del own
    next_owner = torch.full([1024], 2.0, device=me.device)
    torch.cuda.synchronize()
    return (copy[0].item(), next_owner[0].item()) == (1, 2)


@race(world=2)
def an_asynchronous_collective(me, side, is_ordered):
    own = me.tensor(1)
    time.sleep(2 * me.rank)
    work = dist.all_reduce(own, async_op=True)
    if is_ordered:
        work.wait()
    copy = own + 0
    work.wait()
    return me.read(copy) == [2]


@race(world=2)
def a_collective_on_a_side_stream(me, side, is_ordered):
    own = me.tensor(1)
    time.sleep(2 * me.rank)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(own)
    if is_ordered:
        torch.cuda.current_stream().wait_stream(side)
    copy = own + 0
    torch.cuda.synchronize()
    return me.read(copy) == [2]


def see_if_the_host_waits(me, actions, busy):
    """Notes for each action whether the kernel on the busy stream is over when it returns."""

    def has_waited(action):
        action()
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            torch.cuda._sleep(CYCLES)
            (over := torch.cuda.Event()).record()
        action()
        # The event comes before the action on its stream, so no wait can end before it.
        return "waits" if over.query() else "goes on"

    for name, action in actions.items():
        me.see(name, lambda action=action: has_waited(action))
    torch.cuda.synchronize()


@check(world=1, worth=Worth.HIGH, needs_a_gpu=True)
def host_waits_for_its_stream(me):
    own, plain, pinned = torch.ones(4, device=me.device), torch.ones(4), torch.ones(4).pin_memory()
    actions = {
        "a kernel": lambda: own.add_(1),
        "an allocation": lambda: torch.empty(4, device=me.device),
        "item": lambda: own[0].item(),
        "tolist": own.tolist,
        "nonzero": own.nonzero,
        "torch.tensor": lambda: torch.tensor([1.0], device=me.device),
        "a copy to the GPU": lambda: own.copy_(plain),
        "a copy to pinned memory": lambda: pinned.copy_(own),
        "non-blocking, from pinned memory": lambda: own.copy_(pinned, non_blocking=True),
        "non-blocking, from other memory": lambda: own.copy_(plain, non_blocking=True),
        "non-blocking, to pinned memory": lambda: pinned.copy_(own, non_blocking=True),
        "non-blocking, to other memory": lambda: plain.copy_(own, non_blocking=True),
        "500 launches": lambda: [own.add_(1) for _ in range(500)],
        "1,500 launches": lambda: [own.add_(1) for _ in range(1500)],
    }
    see_if_the_host_waits(me, actions, torch.cuda.current_stream())


@check(world=1, worth=Worth.HIGH, needs_a_gpu=True)
def host_waits_for_another_stream(me):
    def free_and_empty_the_cache():
        torch.empty(64 << 20, dtype=torch.uint8, device=me.device)
        torch.cuda.empty_cache()

    own, side = torch.ones(4, device=me.device), torch.cuda.Stream()
    actions = {
        "item": lambda: own[0].item(),
        "the current stream's synchronize": torch.cuda.current_stream().synchronize,
        "that stream's synchronize": side.synchronize,
        "an event's synchronize": lambda: side.record_event().synchronize(),
        "wait_stream": lambda: torch.cuda.current_stream().wait_stream(side),
        "torch.cuda.synchronize": torch.cuda.synchronize,
        "empty_cache": free_and_empty_the_cache,
    }
    see_if_the_host_waits(me, actions, side)
