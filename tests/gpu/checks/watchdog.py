"""What follows a timeout. Rank 0 makes a call that rank 1 never joins."""

import time
from datetime import timedelta

import torch.distributed as dist

from tests.gpu.check import Worth, check

TIMEOUT = 3
HANDLING, MONITOR = "`ASYNC_ERROR_HANDLING`", ("`ENABLE_MONITORING`", "`HEARTBEAT_TIMEOUT_SEC`")
CAUGHT, SIGNALLED = "Watchdog caught collective operation timeout", "Received a dump signal"


def settings(**values):
    return {f"TORCH_NCCL_{name}": str(value) for name, value in values.items()}


def on_a_timeout(name, *rows, lifetime=16, worth=Worth.USUAL, open_points=None, **values):
    """The watchdog acts 4 s after the timeout. It would be 1 s if the pause were not fourfold."""
    return check(
        *rows,
        name=name,
        args=(lifetime,),
        worth=worth,
        variables=settings(WAIT_TIMEOUT_DUMP_MILSEC=1000, **values),
        phrases=(CAUGHT, SIGNALLED),
        open_points=open_points or {},
    )


def with_a_monitor(name, *rows, **values):
    """The heartbeat outlasts the watchdog's pause, or the monitor would take that for a hang."""
    quiet = {"ASYNC_ERROR_HANDLING": 0, "HEARTBEAT_TIMEOUT_SEC": 10}
    return on_a_timeout(name, *rows, lifetime=26, worth=Worth.LOW, **quiet, **values)


@with_a_monitor("no_dump_signal", "`DUMP_ON_TIMEOUT`", DUMP_ON_TIMEOUT=0)
@with_a_monitor("no_monitoring", *MONITOR, ENABLE_MONITORING=0)
@with_a_monitor("the_monitor_ends_every_rank", *MONITOR, "`DUMP_ON_TIMEOUT`")
@on_a_timeout("desync_debug", "`DESYNC_DEBUG`", ASYNC_ERROR_HANDLING=0, DESYNC_DEBUG=1)
@on_a_timeout("the_watchdog_only_logs", HANDLING, ASYNC_ERROR_HANDLING=0)
@on_a_timeout("the_watchdog_only_aborts", HANDLING, ASYNC_ERROR_HANDLING=2)
@on_a_timeout("the_watchdog_only_kills", HANDLING, ASYNC_ERROR_HANDLING=3)
@on_a_timeout(
    "the_watchdog_aborts_and_kills",
    "A timeout",
    HANDLING,
    "`WAIT_TIMEOUT_DUMP_MILSEC`",
    worth=Worth.HIGH,
    open_points={"* call": "the host may run on between the abort and the signal"},
    ASYNC_ERROR_HANDLING=1,
)
@on_a_timeout("blocking_wait_without_a_work", "`BLOCKING_WAIT`", BLOCKING_WAIT=1)
def a_timeout(me, lifetime):
    me.connect(timeout=TIMEOUT)
    me.after(TIMEOUT + 2.5, lambda: me.note("alive in the pause", True))
    me.after(lifetime, me.quit)
    if me.rank == 0:
        me.see("the call", lambda: bool(me.total()), 2 * lifetime)
        me.see("a later call", lambda: bool(me.total()), 2 * lifetime)
    time.sleep(2 * lifetime)


@check("`BLOCKING_WAIT`", name="wait_with_a_timeout", args=("timed",))
@check("`BLOCKING_WAIT`", name="blocking_recv", args=("recv",), variables=settings(BLOCKING_WAIT=1))
@check("`BLOCKING_WAIT`", args=("wait",), variables=settings(BLOCKING_WAIT=1))
def blocking_wait(me, how):
    def call():
        if how == "recv":
            dist.recv(own, 1, group)
        else:
            limit = [timedelta(seconds=TIMEOUT)] * (how == "timed")
            dist.all_reduce(own, async_op=True).wait(*limit)

    me.connect(timeout=TIMEOUT if how == "wait" else None)
    own = me.tensor(1)
    if how == "recv":
        group = dist.new_group(timeout=timedelta(seconds=3 * TIMEOUT))  # time enough to connect
        (dist.send if me.rank else dist.recv)(own, 1 - me.rank, group)
        me.synchronize()
        me.meet()
    if me.rank == 0:
        me.see("call", call)
    me.give_up()
