"""What waits for what, on groups that are connected."""

import torch
import torch.distributed as dist

from tests.gpu.check import Worth, check
from tests.gpu.witness import STUCK_AFTER

KIB, MIB = 1 << 10, 1 << 20


def pass_on(me, tensor, sender=0, **options):
    (dist.send if me.rank == sender else dist.recv)(tensor, 1 - me.rank, **options)


def connect_both_directions(me, is_bound=False):
    me.connect(is_bound=is_bound)
    for sender in range(2):
        pass_on(me, me.tensor(1), sender)
    me.synchronize()
    me.meet()


@check("`wait()` and blocking calls", worth=Worth.HIGH)
def the_host_runs_ahead(me):
    def start_and_wait():
        dist.all_reduce(own, async_op=True).wait()

    me.connect()
    own = me.tensor(1)
    start_and_wait()
    dist.barrier()
    actions = {
        "a blocking call": lambda: dist.all_reduce(own),
        "wait()": start_and_wait,
        "a barrier": dist.barrier,
    }
    for name, action in actions.items():
        me.see_who_waits(name, 1, action)
        me.synchronize()
    me.see("the sum", lambda: me.read(own))


@check(
    "A collective ends",
    worth=Worth.HIGH,
    open_points={"* root": "a rank that only sends can finish alone, if its data fits a buffer"},
)
def a_collective_needs_every_member(me):
    me.connect()
    own = me.tensor(1)
    calls = {
        "all_reduce": lambda: dist.all_reduce(own),
        "broadcast from a late rank": lambda: dist.broadcast(own, 1),
        "broadcast as the root": lambda: dist.broadcast(own, 0),
        "reduce to a late root": lambda: dist.reduce(own, 1),
    }
    for name, call in calls.items():
        call()  # connects whatever its algorithm needs
        me.synchronize()
        me.see_who_waits(name, 1, lambda call=call: (call(), me.synchronize()), lateness=3)


@check("Two groups used in opposite orders", worth=Worth.HIGH)
def opposite_orders(me):
    def use_both(is_async):
        pairs = zip(tensors, groups, strict=True)
        works = [dist.all_reduce(own, group=group, async_op=is_async) for own, group in pairs]
        for work in filter(None, works):
            work.wait()
        return [me.read(own) for own in tensors]

    me.connect()
    groups, tensors = [dist.group.WORLD, dist.new_group()], [me.tensor(1), me.tensor(1)]
    use_both(is_async=True)
    if me.rank:
        groups.reverse()
    for name, is_async in (("asynchronous", True), ("blocking", False)):
        me.meet()
        me.see(name, lambda is_async=is_async: use_both(is_async), STUCK_AFTER)


@check("Tags", worth=Worth.HIGH)
def tags(me):
    def exchange():
        start, order = (dist.irecv, (2, 1)) if me.rank else (dist.isend, (1, 2))
        for work in [start(tagged[tag], 1 - me.rank, tag=tag) for tag in order]:
            work.wait()
        return [me.read(tagged[tag]) for tag in (1, 2)]

    connect_both_directions(me)
    tagged = {tag: me.tensor(0 if me.rank else tag) for tag in (1, 2)}
    me.see("by tag", exchange)


@check(
    "A send before its receive",
    worth=Worth.HIGH,
    open_points={"about *": "the size of the buffer depends on the transport"},
)
def a_send_before_its_receive(me):
    connect_both_directions(me)
    sizes = {"1 KiB": KIB, "64 KiB": 64 * KIB, "32 MiB": 32 * MIB}
    sizes |= {f"about {size} KiB": size * KIB for size in (512, 1024, 2048, 4096)}
    for name, size in sizes.items():
        message = torch.zeros(size, dtype=torch.uint8, device=me.device)

        def pass_it_on(message=message):
            pass_on(me, message)
            me.synchronize()

        pass_it_on()
        me.see_who_waits(name, 1, pass_it_on, lateness=2.5)


@check("`batch_isend_irecv`", worth=Worth.HIGH)
def a_batch_is_one_operation(me):
    def exchange():
        peer = 1 - me.rank
        ops = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
        works = dist.batch_isend_irecv(ops)
        for work in works:
            work.wait()
        return [len(works), me.read(received[-1:])]

    me.connect()
    sent = torch.full([4 * MIB], me.rank + 1.0, device=me.device)  # too large for any buffer
    received = torch.zeros_like(sent)
    me.see("works and value", exchange)


@check("Messages outside a batch", worth=Worth.HIGH)
def both_ranks_receive_first(me):
    def exchange():
        for work in [dist.irecv(received, 1 - me.rank), dist.isend(sent, 1 - me.rank)]:
            work.wait()
        return me.read(received)

    connect_both_directions(me)
    sent, received = me.tensor(me.rank + 1), me.tensor(0)
    me.see("irecv and then isend", exchange, STUCK_AFTER)


@check("Messages outside a batch", name="a_batch_and_a_plain_receive_when_bound", args=(True,))
@check("Messages outside a batch", "`batch_isend_irecv`", args=(False,))
def a_batch_and_a_plain_receive(me, is_bound):
    def exchange():
        if me.rank:
            dist.recv(message, 0)
        else:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, message, 1)])[0].wait()
        return me.read(message)

    me.connect(is_bound=is_bound)
    message = me.tensor(me.rank + 1)
    me.see("message", exchange, 2 * STUCK_AFTER)
