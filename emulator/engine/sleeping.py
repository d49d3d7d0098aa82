"""Sleeps, and loops of them that would never end."""

from __future__ import annotations

from emulator.comm.protocol import AwaitSiblings, External, Sleep
from emulator.comm.stores.servers import Servers
from emulator.comm.world import RankState, Steps, World
from emulator.engine.external_waits import ExternalWaits
from emulator.model.trace.records import KeyWait, Stall
from emulator.model.units import HOUR

# With nothing else happening, a rank polls for ever after (this many sleeps, over this long).
_ENDLESS = ((10_000, 24 * HOUR), (500_000, HOUR))
# Sooner, if it is known to look at something that only another rank can change.
_ENDLESS_IN_VAIN = ((10_000, HOUR),)
_REPEATS_OF_A_POLLER = 1000


def sleep(
    world: World, servers: Servers, outside: ExternalWaits, rank: RankState, request: Sleep
) -> Steps[list[External]]:
    """A rank that polls for ever is left asleep, until another does something."""
    if rank.completions:
        return []
    wait = world.wait_for(rank, Stall.SLEEPING, request.site)
    if polls_for_ever(world, rank, request, is_in_vain=bool(request.polled or request.has_looked)):
        wait = wait._replace(subject=Stall.POLLING, since=world.progressed)
        if request.polled and (handle := servers.handles.get(request.polled[0])):
            data = handle.server.data
            wait = wait._replace(subject=KeyWait(data.id, request.polled[1], tuple(data.values)))
        world.pollers.append(rank)
    else:
        world.wake_pollers()
        world.wake_at(rank, wait, request.until, is_a_poll=rank.is_polling)
    rank.sleep = request
    if request.externals:
        outside.sleepers[rank] = request
    try:
        yield from world.block(rank, wait, wakes_on_completion=True)
    finally:
        rank.sleep = None
        outside.sleepers.pop(rank, None)
    if rank in world.pollers:
        world.pollers.remove(rank)
    return outside.spent(request)


def polls_for_ever(
    world: World, rank: RankState, request: Sleep | AwaitSiblings, is_in_vain: bool
) -> bool:
    rank.is_polling = request.repeats >= _REPEATS_OF_A_POLLER
    if rank.polling_since != world.progressed:
        rank.polling_since, rank.polls = world.progressed, 0
    rank.polls += request.polls
    quiet = world.now - world.progressed
    limits = _ENDLESS_IN_VAIN if is_in_vain else _ENDLESS
    return any(rank.polls >= often and quiet >= long for often, long in limits)
