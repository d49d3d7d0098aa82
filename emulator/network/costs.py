"""How long an operation takes when nothing else uses its links.

NCCL estimates the time of each algorithm with each protocol, and runs the quickest. This model
does the same with the latencies and efficiencies of NCCL's tuning tables. It adds one term, for
filling the pipeline.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from emulator.network.hardware import Timing
from emulator.network.paths import GroupPlacement
from emulator.network.patterns import Load, Pattern


class Cost(NamedTuple):
    time: float
    local: float = 0  # the part of that time for which the links within a node are busy
    network: float = 0  # likewise for the links between nodes


class NcclProtocol(NamedTuple):
    start: float  # time to start, on top of the kernel's launch
    ring_hop: float  # a hop within a node, in multiples of the hardware's latency
    tree_hop: float
    ring_crossing: float  # a hop between nodes, on top of the fabric's latency
    tree_crossing: float
    trips: int  # how often a hop between nodes pays the fabric's latency
    payload: float  # the fraction of the bytes on the wire that are data, not flags


LL = NcclProtocol(0, 1, 1, 700, 3_000, trips=1, payload=0.5)
LL128 = NcclProtocol(7_400, 3.17, 2.08, 2_000, 6_500, trips=1, payload=0.92)
SIMPLE = NcclProtocol(1_800, 5.67, 6.67, 10_000, 10_000, trips=2, payload=1)

# Efficiencies are fractions of a link's bandwidth.
_LL_EFFICIENCY_IN_A_NODE = 0.375
_LL_EFFICIENCY_ACROSS_NODES = 0.1
_TREE_EFFICIENCY = 0.92
_NVLS_EFFICIENCY = 0.85
_NVLS_TREE_EFFICIENCY = 0.92
_MESSAGE_EFFICIENCY = 0.85
_LOCAL_ALL_TO_ALL_EFFICIENCY = 0.92
_PROXY_HOP = 1_500  # the least that a hop takes in a ring that also crosses nodes
_NVLS_LATENCY = 50_000
_TIME_PER_REMOTE_PEER = 1_500
# Chunks follow each other through the stages, which adds this multiple of sqrt(latency * wire).
_RING_FILL = 0.2
_TREE_FILL = 0.5


class _Candidate(NamedTuple):
    """One algorithm with one protocol, among which NCCL chooses."""

    protocol: NcclProtocol
    latency: float
    local: float  # bytes through the busiest GPU's link, divided by the algorithm's efficiency
    network: float  # likewise through the NICs of the busiest node
    fill: float = _RING_FILL


def _protocols(timing: Timing) -> tuple[NcclProtocol, ...]:
    return (LL, LL128, SIMPLE) if timing.has_nvlink else (LL, SIMPLE)


def _crossing(timing: Timing, protocol: NcclProtocol, is_tree: bool) -> float:
    """Returns the latency of a hop between two nodes."""
    overhead = protocol.tree_crossing if is_tree else protocol.ring_crossing
    return overhead + protocol.trips * timing.network_latency


def _rings(
    timing: Timing, group: GroupPlacement, rounds: int, carried: float
) -> Iterator[_Candidate]:
    fill = _RING_FILL if group.nodes == 1 else 0  # the long hops between nodes hide the filling
    for protocol in _protocols(timing):
        hop = protocol.ring_hop * timing.local_latency
        hop = max(hop, _PROXY_HOP) if group.nodes > 1 else hop
        crossing = _crossing(timing, protocol, is_tree=group.most_per_node == 1)
        one_round = (group.ranks - group.nodes) * hop + (group.nodes - 1) * crossing
        yield _Candidate(protocol, rounds * one_round, carried, carried, fill)


def _all_reduce(timing: Timing, group: GroupPlacement, load: Load) -> Iterator[_Candidate]:
    size, depth = load.size, math.log2(group.nodes)
    yield from _rings(timing, group, 2, 2 * size * (group.ranks - 1) / group.ranks)
    # A node has three neighbours in one of the two trees and one in the other, unless there are
    # only two nodes.
    across = size * min(group.nodes - 1, 2) / _TREE_EFFICIENCY
    if group.nodes > 1:
        for protocol in _protocols(timing):
            chain = (group.most_per_node - 1) * protocol.tree_hop * timing.local_latency
            latency = 2 * (chain + depth * _crossing(timing, protocol, is_tree=True))
            yield _Candidate(protocol, latency, 2 * size / _TREE_EFFICIENCY, across, _TREE_FILL)
    if timing.has_nvls and group.fewest_per_node > 2:
        local = size * (1 + 1 / group.fewest_per_node) / _NVLS_EFFICIENCY
        latency = _NVLS_LATENCY + 2 * depth * _crossing(timing, SIMPLE, is_tree=True)
        if group.nodes == 1:
            yield _Candidate(SIMPLE, latency, local, 0)
        else:
            yield _Candidate(SIMPLE, latency, local / _NVLS_TREE_EFFICIENCY, across, _TREE_FILL)


def _messages(
    timing: Timing, group: GroupPlacement, local: float, network: float
) -> Iterator[_Candidate]:
    """Yields the candidates for a rank that sends to all its peers at once."""
    posting = max(group.ranks - group.fewest_per_node - 1, 0) * _TIME_PER_REMOTE_PEER
    for protocol in (LL, SIMPLE):
        hop = protocol.ring_hop * timing.local_latency
        latency = posting + _crossing(timing, protocol, is_tree=True) if group.nodes > 1 else hop
        yield _Candidate(protocol, latency, local, network / _MESSAGE_EFFICIENCY)


def _all_to_all(timing: Timing, group: GroupPlacement, load: Load) -> Iterator[_Candidate]:
    share, per_node = load.size / group.ranks, group.fewest_per_node
    remote = share * (group.ranks - per_node) if load.remote is None else load.remote
    # Without NVLink, the GPU's PCIe link carries the bytes for other nodes as well.
    local = max(load.size - share - (remote if timing.has_nvlink else 0), 0)
    return _messages(timing, group, local / _LOCAL_ALL_TO_ALL_EFFICIENCY, remote * per_node)


def _star(timing: Timing, group: GroupPlacement, load: Load) -> Iterator[_Candidate]:
    share, per_node = load.size / group.ranks, group.most_per_node
    local, remote = share * (per_node - 1), share * (group.ranks - per_node)
    root_nics = max(group.nics / group.fewest_per_node, 1)
    network = remote * group.nics / root_nics
    return _messages(timing, group, local / _LOCAL_ALL_TO_ALL_EFFICIENCY, network)


def _candidates(timing: Timing, group: GroupPlacement, load: Load) -> Iterator[_Candidate]:
    match load.pattern:
        case Pattern.ALL_REDUCE | Pattern.BARRIER:
            return _all_reduce(timing, group, load)
        case Pattern.ALL_GATHER | Pattern.REDUCE_SCATTER:
            return _rings(timing, group, 1, load.size * (group.ranks - 1) / group.ranks)
        case Pattern.BROADCAST | Pattern.REDUCE:
            return _rings(timing, group, 1, load.size)
        case Pattern.ALL_TO_ALL:
            return _all_to_all(timing, group, load)
        case Pattern.GATHER | Pattern.SCATTER:
            return _star(timing, group, load)
        case Pattern.MESSAGE:
            return _messages(timing, group, load.size / _MESSAGE_EFFICIENCY, load.size)


def _cost(timing: Timing, group: GroupPlacement, candidate: _Candidate) -> Cost:
    protocol, crosses_nodes = candidate.protocol, group.nodes > 1
    local = network = 0.0
    if group.most_per_node > 1:
        local = candidate.local / timing.local_bandwidth / protocol.payload
    if crosses_nodes:
        nics = min(group.nics * timing.network_bandwidth, group.fewest_per_node * timing.pcie)
        network = candidate.network / nics / protocol.payload
    wire = max(local, network)
    if protocol is LL and timing.has_nvlink:
        efficiency = _LL_EFFICIENCY_ACROSS_NODES if crosses_nodes else _LL_EFFICIENCY_IN_A_NODE
        carried = max(candidate.local, candidate.network) if crosses_nodes else candidate.local
        wire = max(wire, carried / (timing.local_bandwidth * efficiency))
    latency = timing.launch + protocol.start + candidate.latency
    return Cost(latency + wire + candidate.fill * math.sqrt(latency * wire), local, network)


def _socket_steps(pattern: Pattern, ranks: int) -> tuple[float, float]:
    """Returns the number of hops in sequence, and the multiple of the size that a rank moves."""
    all_but_own_share = (ranks - 1) / ranks
    if pattern in (Pattern.ALL_REDUCE, Pattern.REDUCE_SCATTER):
        return 2 * (ranks - 1), 2 * all_but_own_share
    if pattern is Pattern.REDUCE:
        return ranks, 2 * all_but_own_share
    if pattern in (Pattern.BROADCAST, Pattern.BARRIER):
        depth = math.ceil(math.log2(ranks))
        return depth, depth
    return ranks - 1, 1 if pattern is Pattern.MESSAGE else all_but_own_share


def _on_sockets(timing: Timing, group: GroupPlacement, load: Load) -> Cost:
    """Returns the cost with Gloo's algorithms."""
    hops, multiple = _socket_steps(load.pattern, group.ranks)
    if group.nodes == 1:
        local, network = multiple * load.size / timing.local_bandwidth, 0.0
    else:
        local, network = 0.0, multiple * load.size / timing.network_bandwidth
    across = (group.nodes - 1) / max(group.ranks - 1, 1)
    latency = across * timing.network_latency + (1 - across) * timing.local_latency
    return Cost(timing.launch + hops * latency + local + network, local, network)


def cost_of(timing: Timing, group: GroupPlacement, load: Load) -> Cost:
    if timing.uses_sockets:
        return _on_sockets(timing, group, load)
    if group.ranks == 1:
        return Cost(timing.launch)
    return min(_cost(timing, group, candidate) for candidate in _candidates(timing, group, load))
