"""Sleeps, and loops of them that would never end."""

from __future__ import annotations

from emulator.engine.messages import Listen, Sleep
from emulator.engine.store_servers import Servers
from emulator.engine.world import Rank, Steps, World
from emulator.trace.records import KeyWait, Stall
from emulator.trace.units import HOUR

# With nothing happening in the world, a rank polls for ever after this many sleeps in a state that
# repeats, or, in one that does not, after (this many, over this long).
_STEADY_POLLS = 1000
_RESTLESS_POLLS = ((10_000, 24 * HOUR), (500_000, HOUR))


def sleep(world: World, servers: Servers, rank: Rank, request: Sleep) -> Steps[None]:
    """A rank that polls for ever is left asleep, until another does something."""
    if rank.completions:
        return
    rank.is_polling = request.is_steady
    wait = world.wait_for(rank, Stall.SLEEPING, request.site)
    if polls_for_ever(world, rank, request):
        wait = wait._replace(subject=Stall.POLLING, since=world.progressed)
        if request.polled and (handle := servers.handles.get(request.polled[0])):
            data = handle.server.data
            wait = wait._replace(subject=KeyWait(data.id, request.polled[1], tuple(data.values)))
        world.pollers.append(rank)
    else:
        if not request.is_steady:
            world.wake_pollers()
        world.wake_at(rank, wait, request.until)
    yield from world.block(rank, wait, wakes_on_completion=True)
    if rank in world.pollers:
        world.pollers.remove(rank)


def polls_for_ever(world: World, rank: Rank, request: Sleep | Listen) -> bool:
    if rank.polling_since != world.progressed:
        rank.polling_since, rank.polls, rank.steady_polls = world.progressed, 0, 0
    rank.polls += request.polls
    rank.steady_polls = rank.steady_polls + request.polls if request.is_steady else 0
    if rank.steady_polls >= _STEADY_POLLS:
        rank.steady_polls = 0  # once woken, it gets to look again
        return True
    quiet = world.now - world.progressed
    return any(rank.polls >= often and quiet >= long for often, long in _RESTLESS_POLLS)
