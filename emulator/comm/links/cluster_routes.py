"""From a call to the way that it takes through the cluster, and to what it costs there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from emulator.backends.gloo import rules as gloo
from emulator.comm.links import routes
from emulator.model.operations import OPERATIONS, POINT_TO_POINT, Kind, Signature
from emulator.model.trace.records import Call
from emulator.network import costs, paths
from emulator.network.cluster import Cluster
from emulator.network.costs import Cost
from emulator.network.paths import Path, Spread
from emulator.network.patterns import Load
from emulator.network.sharing import Lane

_ON_THEIR_OWN_PATH = frozenset({Kind.ALL_TO_ALL, Kind.GATHER, Kind.SCATTER})


class Route:
    """That of a group's collectives of one pattern, or of the messages between two ranks."""

    __slots__ = ("_find", "_path", "lane", "latest", "spread")

    def __init__(self, spread: Spread, find: Callable[[], Path]) -> None:
        self.spread, self._find = spread, find
        self._path: Path | None = None
        self.lane: Lane | None = None
        self.latest: tuple[Signature, Cost] | None = None

    @property
    def path(self) -> Path:
        if self._path is None:
            self._path = self._find()
        return self._path


_cost = functools.lru_cache(maxsize=4096)(costs.cost_of)


class Routes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[Hashable, Route] = {}
        self._spreads: dict[Spread, Spread] = {}  # one copy of each

    def of(self, call: Call) -> Route:
        kind, is_gloo = call.signature.kind, call.group.backend == "gloo"
        if kind in POINT_TO_POINT:
            assert call.peer is not None
            ends = (call.rank, call.peer) if kind is Kind.SEND else (call.peer, call.rank)
            return self.between(*ends, is_gloo)
        is_usual = is_gloo or kind not in _ON_THEIR_OWN_PATH
        key = call.group if is_usual else (call.group, kind, call.signature.root)
        return self._known.get(key) or self._add(key, call.group.members, self._finder(call))

    def between(self, source: int, target: int, is_gloo: bool) -> Route:
        if way := self._known.get(key := (source, target, is_gloo)):
            return way
        ends = tuple({source: None, target: None})
        if is_gloo:
            return self._add(key, ends, functools.partial(paths.of_sockets, self._cluster, ends))
        find = functools.partial(paths.star, self._cluster, source, ends, True)
        return self._add(key, ends, find)

    def _finder(self, call: Call) -> Callable[[], Path]:
        cluster, members, kind = self._cluster, call.group.members, call.signature.kind
        if call.group.backend == "gloo":
            return functools.partial(paths.of_sockets, cluster, members)
        if kind in (Kind.GATHER, Kind.SCATTER):
            root = members[call.signature.root or 0]
            return functools.partial(paths.star, cluster, root, members, kind is Kind.SCATTER)
        return functools.partial(paths.among, cluster, members, kind is Kind.ALL_TO_ALL)

    def _add(self, key: Hashable, ranks: Sequence[int], find: Callable[[], Path]) -> Route:
        spread = paths.spread_of(self._cluster, ranks)
        way = self._known[key] = Route(self._spreads.setdefault(spread, spread), find)
        return way

    def cost(self, way: Route, call: Call) -> Cost:
        call = routes.sending_side(call)
        signature, is_gloo = call.signature, call.group.backend == "gloo"
        if way.latest is not None and way.latest[0] is signature and not signature.sends:
            return way.latest[1]
        timing = self._cluster.socket_timing if is_gloo else self._cluster.timing
        if timing is None:
            time = gloo.duration(signature)
            cost = Cost(time, network=time - gloo.LATENCY)
        else:
            cost = _cost(timing, way.spread, self._load(call, way.spread.ranks))
        way.latest = signature, cost
        return cost

    def _load(self, call: Call, ranks: int) -> Load:
        signature, operation = call.signature, OPERATIONS[call.signature.kind]
        if signature.pickled:
            return operation.load(0, ranks)
        if call.site.api == "all_gather" and len(signature.shapes) > 1:  # uneven, and so listed
            return Load(operation.pattern, signature.nbytes)
        if signature.kind is not Kind.ALL_TO_ALL:
            return operation.load(signature.nbytes, ranks)
        if len(set(signature.sends)) <= 1 and signature.sends == signature.receives:
            return Load(operation.pattern, sum(signature.sends))
        sizes = max(signature.sends, signature.receives, key=sum)
        node_of, members = self._cluster.node_of, call.group.members
        home = node_of(call.rank)
        afar = sum(
            size for rank, size in zip(members, sizes, strict=False) if node_of(rank) != home
        )
        moved = sum(sizes) - sizes[call.position]
        return Load(operation.pattern, moved * ranks // max(ranks - 1, 1), afar)
