"""What the operations take, refuse and compute."""

import math

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.gpu.check import Worth, check
from tests.gpu.witness import STUCK_AFTER


@check(worth=Worth.FIRST, variables={"NCCL_DEBUG": "INFO"})
def every_collective(me):
    def after(call, output, *args):
        call(output, *args)
        return me.read(output)

    def own():
        return me.tensor(10 * me.rank + 1, 10 * me.rank + 2)

    def gather():
        shares = [me.tensor(0, 0) for _ in range(2)]
        dist.gather(own(), shares if me.rank == 0 else None, 0)
        return me.read(torch.cat(shares))

    me.init()
    shares = list(own().split(1)) if me.rank == 1 else None
    me.see("all_reduce", me.total, limit=45)
    me.see("broadcast", lambda: after(dist.broadcast, own(), 1))
    me.see("all_gather", lambda: after(dist.all_gather_into_tensor, me.tensor(0, 0, 0, 0), own()))
    me.see("reduce_scatter", lambda: after(dist.reduce_scatter_tensor, me.tensor(0), own()))
    me.see("all_to_all", lambda: after(dist.all_to_all_single, me.tensor(0, 0), own()))
    me.see("gather", gather)
    me.see("scatter", lambda: after(dist.scatter, me.tensor(0), shares, 1))
    me.see("message", lambda: after(dist.recv if me.rank else dist.send, own(), 1 - me.rank))
    me.see("barrier", dist.barrier)
    me.see("destroy", dist.destroy_process_group)


@check(worth=Worth.HIGH, is_set_up_by_dryrank=True)
def a_group_that_dryrank_made(me):
    me.see("first barrier", dist.barrier)
    me.see("all_reduce", me.total)


@check(
    "Tensors",
    "Default timeout",
    "Sparse `all_reduce`",
    "`BAND`, `BOR`, `BXOR`",
    "A tensor that is not contiguous",
    "A receive from any source",
)
def refusals(me):
    me.init(timeout=None)
    me.total()
    backend = dist.group.WORLD._get_backend(me.device)
    me.see("default timeout", lambda: backend.options._timeout.total_seconds())
    me.see("on the CPU", lambda: me.total(torch.ones(1)))
    me.see("sparse", lambda: dist.all_reduce(torch.eye(2).to_sparse().to(me.device)))
    for name in ("BAND", "BOR", "BXOR"):
        bits, op = me.tensor(me.rank + 5, dtype=torch.int32), getattr(ReduceOp, name)
        me.see(name, lambda bits=bits, op=op: me.total(bits, op=op))
    me.see("every other element", lambda: me.total(me.tensor(1, 2, 3, 4)[::2]))
    me.see("transposed", lambda: me.total(me.tensor([1, 2], [3, 4]).t()))
    me.see("afterwards", me.total)
    me.see("any source", lambda: dist.recv(me.tensor(0)), STUCK_AFTER)


@check(
    "`AVG` of floats",
    "`AVG` of integers",
    "`PREMUL_SUM`",
    "`SUM` of booleans",
    "The other ranks' tensors in `reduce`",
    "Order of a sum",
    world=3,
    open_points={"order of a sum": "it depends on the algorithm that NCCL picks"},
)
def arithmetic(me):
    def average_overflows():
        return math.isinf(me.total(me.tensor(60000, dtype=torch.half), op=ReduceOp.AVG)[0])

    def premultiplied(dtype):
        return me.total(me.tensor(me.rank + 1, dtype=dtype), op=dist._make_nccl_premul_sum(2.0))

    def bytes_of_a_sum():
        dist.all_reduce(flags := me.tensor(True, me.rank == 0, False, dtype=torch.bool))
        return me.read(flags.view(torch.uint8))

    def reduced():
        dist.reduce(own := me.tensor(*[me.rank + 1] * 6), 0)
        return me.read(own)

    me.connect()
    whole = me.tensor(2**me.rank, -(2**me.rank), dtype=torch.int32)
    me.see("average of halves overflows", average_overflows)
    me.see("average of integers", lambda: me.total(whole, op=ReduceOp.AVG))
    me.see("sum of booleans", bytes_of_a_sum)
    me.see("reduce", reduced)
    # Only the element whose 1 is added last keeps it.
    me.see("order of a sum", lambda: me.total(me.tensor(1e8, -1e8, 1).roll(me.rank)))
    me.see("premultiplied floats", lambda: premultiplied(torch.float32))
    me.see("premultiplied integers", lambda: premultiplied(torch.int32))


@check("float8")
def float8(me):
    def after(call, *args):
        call(own := me.tensor(me.rank + 1).to(torch.float8_e4m3fn), *args)
        return me.read(own.float())

    me.connect()
    me.see("message", lambda: after(dist.recv if me.rank else dist.send, 1 - me.rank))
    me.see("broadcast", lambda: after(dist.broadcast, 1))
    me.see("all_reduce", lambda: after(dist.all_reduce))


@check("Tensors of different sizes in `all_gather`", "Coalesced calls")
def uneven_and_coalesced(me):
    def uneven():
        shares = [me.tensor(0), me.tensor(0, 0)]
        dist.all_gather(shares, me.tensor(*[me.rank + 1] * (me.rank + 1)))
        return me.read(torch.cat(shares))

    def of_a_list():
        dist.all_reduce_coalesced(tensors := [me.tensor(1), me.tensor(2, 3)])
        return me.read(torch.cat(tensors))

    def of_two_kinds():
        group, summed, copied = dist.group.WORLD, me.tensor(1), me.tensor(me.rank + 5)
        group._start_coalescing(me.device)
        group.allreduce([summed])
        group.broadcast([copied])
        group._end_coalescing(me.device).wait()
        return me.read(torch.cat([summed, copied]))

    me.connect()
    outputs = [[me.tensor(0)], [me.tensor(0)]]
    me.see("uneven all_gather", uneven)
    me.see("all_reduce_coalesced", of_a_list)
    me.see("all_gather_coalesced", lambda: dist.all_gather_coalesced(outputs, [me.tensor(1)]))
    me.see("a batch of two kinds", of_two_kinds)


@check("`device_ids` in a barrier")
def barrier_devices(me):
    me.connect()
    me.see("the rank's GPU", lambda: dist.barrier(device_ids=[0]))
    me.see("a GPU that is not there", lambda: dist.barrier(device_ids=[1]))


@check(
    "A list of the wrong length, where the backend would write past its buffer",
    worth=Worth.LOW,
    open_points={"too short": "dryrank refuses on purpose what would overwrite other memory"},
)
def a_list_of_the_wrong_length(me):
    me.connect()
    # What NCCL writes too much stays within the allocator's block of 512 bytes.
    me.see("too short", lambda: (dist.all_gather([me.tensor(0)], me.tensor(1)), me.synchronize()))
