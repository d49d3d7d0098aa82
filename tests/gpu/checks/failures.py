"""Ranks that disagree, die or never come."""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.gpu.check import Worth, check
from tests.gpu.witness import STUCK_AFTER

DIFFERENT_CALLS = "Ranks call different collectives, or name different roots"
UNDEFINED = {"*": "NCCL leaves calls that do not match undefined"}
NEVER_COMES = "A peer never makes its first call"
OVER_SOCKETS = "ranks that share a GPU use sockets, which report a closed connection"


@check("Sizes differ", name="sizes_differ", args=("size",), open_points=UNDEFINED)
@check(DIFFERENT_CALLS, name="roots_differ", args=("root",), open_points=UNDEFINED)
@check(DIFFERENT_CALLS, name="collectives_differ", args=("kind",), open_points=UNDEFINED)
def calls_differ(me, what):
    def call():
        if what == "root":
            dist.broadcast(own, 1 - me.rank)
        elif what == "kind" and me.rank:
            dist.broadcast(own, 0)
        else:
            dist.all_reduce(own)
        me.synchronize()

    me.connect()
    own = torch.ones(2560 * (1 + me.rank * (what == "size")), device=me.device)
    dist.broadcast(own[:1], 0)
    me.synchronize()
    me.meet()
    me.see("call", call, STUCK_AFTER)


@check(
    "Reduce ops differ, or dtypes of the same width",
    open_points={"* values": "which rank reduces an element depends on the algorithm"},
)
def garbage(me):
    me.connect()
    cases = {
        "ops": (me.tensor(2, 3), ReduceOp.MAX if me.rank else ReduceOp.SUM),
        "dtypes": (me.tensor(2, 3, dtype=torch.int32 if me.rank else torch.float32), ReduceOp.SUM),
    }
    for name, (own, op) in cases.items():
        me.see(name, lambda own=own, op=op: bool(me.total(own, op=op)))
        me.see(f"{name} values", lambda own=own: me.read(own))


@check("A peer dies", worth=Worth.HIGH, open_points={"*": OVER_SOCKETS})
def a_peer_dies(me):
    me.connect()
    own = me.tensor(1)
    if me.rank:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(own, async_op=True)
    time.sleep(STUCK_AFTER)
    me.see("is_completed()", work.is_completed)
    me.quit()


@check(NEVER_COMES, name="rank_0_never_comes_when_bound", args=(0, True))
@check(NEVER_COMES, name="rank_1_never_comes", args=(1, False), worth=Worth.HIGH)
@check(NEVER_COMES, name="rank_0_never_comes", args=(0, False), worth=Worth.HIGH)
def a_rank_never_comes(me, absent, is_bound):
    me.init(timeout=8, is_bound=is_bound)
    me.meet()
    if me.rank != absent:
        me.see("first call", me.total, limit=16)


@check("Two ranks on one GPU", is_on_one_host=True)
def two_ranks_on_one_gpu(me):
    os.environ.pop("NCCL_HOSTID", None)  # with which the ranks pose as separate hosts
    me.init()
    me.see("first call", me.total)


@check("Abort", open_points={"the peer's call": OVER_SOCKETS})
def abort(me):
    me.connect()
    own = me.tensor(1)
    if me.rank == 0:
        work = dist.all_reduce(own, async_op=True)
        time.sleep(1)
        me.see("abort", dist.group.WORLD.abort)
        time.sleep(1)
        me.see("is_completed()", work.is_completed)
        me.see("a later call", me.total, STUCK_AFTER)
    me.meet()
    if me.rank == 1:
        me.see("the peer's call", me.total, STUCK_AFTER)
    me.give_up()
