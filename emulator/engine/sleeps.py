"""Sleeps, and polling loops that would never end."""

from __future__ import annotations

from emulator.comm.protocol import AwaitSiblings, External, Sleep
from emulator.comm.stores.servers import StoreServers
from emulator.comm.world import RankTask, World
from emulator.engine.external_waits import RealTimePacer
from emulator.kernel.tasks import Steps
from emulator.model.trace.rendezvous import KeyWait
from emulator.model.trace.waits import NoProgress, RankWait
from emulator.model.units import HOUR

# With nothing else happening, a loop counts as endless after this many sleeps over this long.
_MANY_SLEEPS, _LONG_TIME = 10_000, HOUR
# Both are enough if the loop is known to check something that only another rank can change.
# Otherwise one of the two must be far exceeded.
_VERY_MANY_SLEEPS, _VERY_LONG_TIME = 500_000, 24 * HOUR
_REPEATS_OF_A_POLLER = 1000


def sleep(
    world: World, servers: StoreServers, externals: RealTimePacer, rank: RankTask, request: Sleep
) -> Steps[list[External]] | None:
    """Parks the rank. One in an endless loop is left asleep until another rank does something."""
    if rank.main.completions or rank.is_woken:
        rank.is_woken = False
        return None
    rank.sleep, on = request, request.awaited and request.awaited.on
    if is_endless := polls_endlessly(
        world, rank, request, request.polled or request.checks_siblings
    ):
        wait = RankWait(rank.index, NoProgress.POLLING, request.site, world.progressed_at, on)
        if request.polled and (handle := servers.handles.get(request.polled[0])):
            data = handle.server.data
            wait = wait._replace(subject=KeyWait(data.id, request.polled[1], tuple(data.values)))
        world.pollers.append(rank)
    else:
        stall = NoProgress.COMPUTING if request.is_for_gpu else NoProgress.SLEEPING
        wait = RankWait(rank.index, stall, request.site, world.now, on)
        world.wake_pollers()
        world.wake_at(rank, wait, request.until, rank.is_polling)
    world.park(rank, wait, None, True)
    is_watched = is_endless or request.externals or request.awaited
    return _watch(world, externals, rank, request) if is_watched else None


def _watch(
    world: World, externals: RealTimePacer, rank: RankTask, request: Sleep
) -> Steps[list[External]]:
    """Lists the sleeping rank for as long as it is parked."""
    if request.externals:
        externals.sleepers[rank] = request
    if request.awaited:
        world.thread_waits[rank] = request.awaited.releaser
    try:
        yield
    finally:
        externals.sleepers.pop(rank, None)
        world.thread_waits.pop(rank, None)
    if rank in world.pollers:
        world.pollers.remove(rank)
    return externals.spent(request)


def polls_endlessly(
    world: World, rank: RankTask, request: Sleep | AwaitSiblings, depends_on_ranks: object
) -> bool:
    """Counts the request's sleeps, and returns whether the rank's loop counts as endless."""
    rank.is_polling = request.repeats >= _REPEATS_OF_A_POLLER
    if rank.polls_since != world.progressed_at:
        rank.polls_since, rank.polls = world.progressed_at, 0
    rank.polls += request.polls
    quiet = world.now - world.progressed_at
    if rank.polls < _MANY_SLEEPS or quiet < _LONG_TIME:
        return False
    return bool(depends_on_ranks) or rank.polls >= _VERY_MANY_SLEEPS or quiet >= _VERY_LONG_TIME
