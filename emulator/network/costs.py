"""How long an operation takes with its links to itself.

NCCL estimates each algorithm with each protocol, and runs the quickest. So does this, with the
latencies and shares of NCCL's tuning tables, and one term more: the filling of the pipeline.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from emulator.network.hardware import Timing
from emulator.network.paths import Spread


class Load(NamedTuple):
    """An operation, as far as its cost goes."""

    kind: str
    size: int  # as nccl-tests counts it: the whole of a rank's larger buffer
    afar: int | None = None  # all_to_all: how much of it is for other nodes, if that is uneven


class Cost(NamedTuple):
    time: float
    local: float = 0  # for how much of that time the links within a node are busy
    network: float = 0


class Protocol(NamedTuple):
    start: float  # beyond the launch
    ring_hop: float  # within a node, in multiples of the hardware's latency
    tree_hop: float
    ring_crossing: float  # between nodes, beyond the fabric's latency
    tree_crossing: float
    trips: int  # how often a crossing pays that latency
    payload: float  # the share of the wire that is not flags


LL = Protocol(0, 1, 1, 700, 3_000, trips=1, payload=0.5)
LL128 = Protocol(7_400, 3.17, 2.08, 2_000, 6_500, trips=1, payload=0.92)
SIMPLE = Protocol(1_800, 5.67, 6.67, 10_000, 10_000, trips=2, payload=1)

_LL_IN_A_NODE = 0.375  # the most that LL gets of a GPU's bandwidth
_LL_ACROSS_NODES = 0.1
_PROXY_HOP = 1_500  # the least that a hop takes in a ring that also crosses nodes
_TREE_SHARE = 0.92
_NVLS_SHARE = 0.85
_NVLS_TREE_SHARE = 0.92
_NVLS_LATENCY = 50_000
_MESSAGE_SHARE = 0.85
_ALL_TO_ALL_SHARE = 0.92  # within a node
_EACH_REMOTE_PEER = 1_500
# Chunks go through the stages one behind another. At best that adds 2 * sqrt(latency * wire time).
_RING_FILL = 0.2
_TREE_FILL = 0.5


class Schedule(NamedTuple):
    """An algorithm with a protocol."""

    protocol: Protocol
    latency: float
    local: float  # bytes through the busiest GPU's link, over the share of it that they can use
    network: float  # likewise through the NICs of the busiest node
    fill: float = _RING_FILL


def _protocols(timing: Timing) -> tuple[Protocol, ...]:
    return (LL, LL128, SIMPLE) if timing.has_nvlink else (LL, SIMPLE)


def _crossing(timing: Timing, protocol: Protocol, is_tree: bool) -> float:
    own = protocol.tree_crossing if is_tree else protocol.ring_crossing
    return own + protocol.trips * timing.network_latency


def _rings(timing: Timing, spread: Spread, rounds: int, carried: float) -> Iterator[Schedule]:
    fill = _RING_FILL * (spread.nodes == 1)  # the long hops between nodes hide it
    for protocol in _protocols(timing):
        hop = protocol.ring_hop * timing.local_latency
        hop = max(hop, _PROXY_HOP) if spread.nodes > 1 else hop
        crossing = _crossing(timing, protocol, is_tree=spread.most == 1)
        a_round = (spread.ranks - spread.nodes) * hop + (spread.nodes - 1) * crossing
        yield Schedule(protocol, rounds * a_round, carried, carried, fill)


def _all_reduce(timing: Timing, spread: Spread, load: Load) -> Iterator[Schedule]:
    size, depth = load.size, math.log2(spread.nodes)
    yield from _rings(timing, spread, 2, 2 * size * (spread.ranks - 1) / spread.ranks)
    # In the two trees a node has three neighbours and one, unless there are only two nodes.
    across = size * min(spread.nodes - 1, 2) / _TREE_SHARE
    for protocol in _protocols(timing) if spread.nodes > 1 else ():
        chain = (spread.most - 1) * protocol.tree_hop * timing.local_latency
        latency = 2 * (chain + depth * _crossing(timing, protocol, is_tree=True))
        yield Schedule(protocol, latency, 2 * size / _TREE_SHARE, across, _TREE_FILL)
    if timing.has_nvls and spread.fewest > 2:
        local = size * (1 + 1 / spread.fewest) / _NVLS_SHARE
        latency = _NVLS_LATENCY + 2 * depth * _crossing(timing, SIMPLE, is_tree=True)
        if spread.nodes == 1:
            yield Schedule(SIMPLE, latency, local, 0)
        else:
            yield Schedule(SIMPLE, latency, local / _NVLS_TREE_SHARE, across, _TREE_FILL)


def _half_an_all_reduce(timing: Timing, spread: Spread, load: Load) -> Iterator[Schedule]:
    return _rings(timing, spread, 1, load.size * (spread.ranks - 1) / spread.ranks)


def _chain(timing: Timing, spread: Spread, load: Load) -> Iterator[Schedule]:
    return _rings(timing, spread, 1, load.size)


def _messages(timing: Timing, spread: Spread, local: float, network: float) -> Iterator[Schedule]:
    """A rank sends to all its peers at once."""
    posting = max(spread.ranks - spread.fewest - 1, 0) * _EACH_REMOTE_PEER
    for protocol in (LL, SIMPLE):
        hop = protocol.ring_hop * timing.local_latency
        latency = posting + _crossing(timing, protocol, is_tree=True) if spread.nodes > 1 else hop
        yield Schedule(protocol, latency, local, network / _MESSAGE_SHARE)


def _send(timing: Timing, spread: Spread, load: Load) -> Iterator[Schedule]:
    return _messages(timing, spread, load.size / _MESSAGE_SHARE, load.size)


def _all_to_all(timing: Timing, spread: Spread, load: Load) -> Iterator[Schedule]:
    share = load.size / spread.ranks
    afar = share * (spread.ranks - spread.fewest) if load.afar is None else load.afar
    near = max(load.size - share - afar * timing.has_nvlink, 0)  # PCIe carries it all
    return _messages(timing, spread, near / _ALL_TO_ALL_SHARE, afar * spread.fewest)


def _through_the_root(timing: Timing, spread: Spread, load: Load) -> Iterator[Schedule]:
    share = load.size / spread.ranks
    near, afar = share * (spread.most - 1), share * (spread.ranks - spread.most)
    its_nics = max(spread.nics / spread.fewest, 1)
    return _messages(timing, spread, near / _ALL_TO_ALL_SHARE, afar * spread.nics / its_nics)


_ALGORITHMS: dict[str, Callable[[Timing, Spread, Load], Iterator[Schedule]]] = {
    "all_reduce": _all_reduce,
    "barrier": _all_reduce,
    "all_gather": _half_an_all_reduce,
    "reduce_scatter": _half_an_all_reduce,
    "broadcast": _chain,
    "reduce": _chain,
    "all_to_all": _all_to_all,
    "gather": _through_the_root,
    "scatter": _through_the_root,
    "send": _send,
}


def _cost(timing: Timing, spread: Spread, schedule: Schedule) -> Cost:
    protocol, is_across = schedule.protocol, spread.nodes > 1
    nics = min(spread.nics * timing.network_bandwidth, spread.fewest * timing.feed)
    local = schedule.local / timing.local_bandwidth / protocol.payload * (spread.most > 1)
    network = schedule.network / nics / protocol.payload * is_across
    wire = max(local, network)
    if protocol is LL and timing.has_nvlink:
        most = timing.local_bandwidth * (_LL_ACROSS_NODES if is_across else _LL_IN_A_NODE)
        wire = max(wire, max(schedule.local, schedule.network * is_across) / most)
    latency = timing.launch + protocol.start + schedule.latency
    return Cost(latency + wire + schedule.fill * math.sqrt(latency * wire), local, network)


def on_nccl(timing: Timing, spread: Spread, load: Load) -> Cost:
    if spread.ranks == 1:
        return Cost(timing.launch)
    schedules = _ALGORITHMS[load.kind](timing, spread, load)
    return min(_cost(timing, spread, schedule) for schedule in schedules)


def _gloo_steps(kind: str, ranks: int) -> tuple[float, float]:
    """How many hops follow one another, and how many times its size the busiest rank moves."""
    most = (ranks - 1) / ranks
    if kind in ("all_reduce", "reduce_scatter", "sparse_all_reduce"):
        return 2 * (ranks - 1), 2 * most
    if kind == "reduce":
        return ranks, 2 * most
    if kind in ("broadcast", "barrier"):
        return (depth := math.ceil(math.log2(ranks))), depth
    return ranks - 1, 1 if kind == "send" else most


def on_gloo(timing: Timing, spread: Spread, load: Load) -> Cost:
    hops, times = _gloo_steps(load.kind, spread.ranks)
    local = times * load.size / timing.local_bandwidth * (spread.nodes == 1)
    network = times * load.size / timing.network_bandwidth * (spread.nodes > 1)
    across = (spread.nodes - 1) / max(spread.ranks - 1, 1)
    latency = across * timing.network_latency + (1 - across) * timing.local_latency
    return Cost(timing.launch + hops * latency + local + network, local, network)
