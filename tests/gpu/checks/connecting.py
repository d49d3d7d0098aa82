"""Which calls connect, and so hold the host until other ranks come."""

import torch.distributed as dist

from tests.gpu.check import Worth, check
from tests.gpu.witness import PATIENCE, STUCK_AFTER

GROUP, RINGS = "The group's communicator", "A communicator's rings"
DIRECTION = "One direction between two ranks"


def see_if_it_holds_the_host(me, name, start):
    """`start` makes an asynchronous call, and rank 1 is late for it."""
    works = []
    me.see_who_waits(name, 1, lambda: works.append(start()))
    for work in works:
        work.wait()
    me.synchronize()


def start_a_message(me, message, sender):
    return (dist.isend if me.rank == sender else dist.irecv)(message, 1 - me.rank)


@check(RINGS, name="rings_without_cumem", args=(True,), variables={"NCCL_CUMEM_ENABLE": "0"})
@check(RINGS, name="rings_at_once", args=(True,), variables={"NCCL_RUNTIME_CONNECT": "0"})
@check("A group connects", GROUP, RINGS, name="a_bound_group", args=(True,), worth=Worth.HIGH)
@check("A group connects", GROUP, name="a_lazy_group", args=(False,), worth=Worth.HIGH)
def first_calls(me, is_bound):
    own = me.tensor(1)
    me.see_who_waits("init", 1, me.prepare(is_bound=is_bound))
    for name in ("first all_reduce", "second all_reduce"):
        see_if_it_holds_the_host(me, name, lambda: dist.all_reduce(own, async_op=True))


@check(GROUP, world=3)
def a_first_batch_between_two(me):
    def start():
        if me.rank == 2:
            me.total()
        else:
            op = dist.P2POp(dist.irecv if me.rank else dist.isend, message, 1 - me.rank)
            dist.batch_isend_irecv([op])[0].wait()

    me.init()
    message = me.tensor(me.rank + 1)
    me.see_who_waits("batch", 2, start, lateness=12)
    if me.rank != 2:
        me.see("all_reduce", me.total)


@check("A pair's communicator", world=3, worth=Worth.HIGH)
def a_pair_connects_alone(me):
    def start(pair):
        if me.rank in pair:
            peer = sum(pair) - me.rank
            works.append((dist.isend if me.rank < peer else dist.irecv)(message, peer))

    me.init()
    message, works = me.tensor(me.rank + 1), []
    me.see_who_waits("a late bystander", 2, lambda: start((0, 1)), lateness=PATIENCE)
    me.see_who_waits("a late peer", 2, lambda: start((0, 2)), lateness=8)
    for work in works:
        work.wait()
    me.see("message", lambda: me.read(message))


@check(DIRECTION, name="directions_after_an_all_to_all", args=(True,))
@check(DIRECTION, args=(False,), worth=Worth.HIGH)
def directions(me, is_after_all_to_all):
    me.connect(is_bound=True)
    if is_after_all_to_all:
        dist.all_to_all_single(me.tensor(0, 0), me.tensor(1, 2))
    message = me.tensor(me.rank + 1)
    for name, sender in (("first send", 0), ("second send", 0), ("first receive", 1)):
        see_if_it_holds_the_host(me, name, lambda it=sender: start_a_message(me, message, it))


@check(DIRECTION, open_points={"*": "each rank takes its peer's handshake for one of another kind"})
def first_sends_cross(me):
    def exchange():
        dist.send(sent, 1 - me.rank)
        dist.recv(received, 1 - me.rank)
        return me.read(received)

    me.connect(is_bound=True)
    sent, received = me.tensor(me.rank + 1), me.tensor(0)
    me.see("send and then recv", exchange, 2 * STUCK_AFTER)


@check("`split_group`", world=3, worth=Worth.LOW)
def split_group(me):
    me.connect(is_bound=True)
    groups = []
    me.see_who_waits("split", 2, lambda: groups.append(dist.split_group(None, [[0, 1]])), 8)
    if groups and me.rank != 2:
        me.see("all_reduce", lambda: me.total(group=groups[0]))


@check("`shrink_group`", world=3, worth=Worth.LOW)
def shrink_group(me):
    def shrink():
        if me.rank != 2:
            groups.append(dist.shrink_group([2]))

    me.connect(is_bound=True)
    groups = []
    me.see_who_waits("shrink", 2, shrink, lateness=20)
    if groups:
        me.see("all_reduce", lambda: me.total(group=groups[0]))
