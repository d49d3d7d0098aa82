"""From a call to the route that it takes through the cluster, and to what it costs there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

from emulator.backends.gloo import rules as gloo
from emulator.comm.links import routes
from emulator.model.operations import OPERATIONS, POINT_TO_POINT, OpKind, Signature
from emulator.model.trace.calls import Call, Group
from emulator.network import costs, paths
from emulator.network.cluster import Cluster
from emulator.network.costs import Cost
from emulator.network.paths import GroupPlacement, TrafficPath
from emulator.network.patterns import DIRECT, STARS, Load, Pattern
from emulator.network.sharing import SharedPath


class Route:
    """The route of a group's collectives of one pattern, or of the messages between two ranks."""

    __slots__ = ("_find", "_path", "latest", "placement", "shared")

    def __init__(self, placement: GroupPlacement, find: Callable[[], TrafficPath]) -> None:
        self.placement, self._find = placement, find
        self._path: TrafficPath | None = None
        self.shared: SharedPath | None = None
        self.latest: tuple[Signature, Cost] | None = None  # a cache of one

    @property
    def path(self) -> TrafficPath:
        if self._path is None:
            self._path = self._find()
        return self._path


_cost = functools.lru_cache(maxsize=4096)(costs.cost_of)


class Routes:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[Hashable, Route] = {}
        self._placements: dict[GroupPlacement, GroupPlacement] = {}  # one copy of each

    def of(self, call: Call) -> Route:
        group, kind, root = call.group, call.signature.kind, call.signature.root
        uses_sockets = group.traits.uses_sockets
        if kind in POINT_TO_POINT:
            assert call.peer is not None
            ends = (call.rank, call.peer) if kind is OpKind.SEND else (call.peer, call.rank)
            return self.between(*ends, uses_sockets)
        pattern = OPERATIONS[kind].pattern
        key = group if uses_sockets or pattern not in DIRECT else (group, kind, root)
        return self._known.get(key) or self._add(key, group.members, uses_sockets, pattern, root)

    def of_sockets(self, group: Group) -> Route:
        return self._known.get(group) or self._add(
            group, group.members, True, Pattern.BARRIER, None
        )

    def between(self, source: int, target: int, uses_sockets: bool) -> Route:
        if route := self._known.get(key := (source, target, uses_sockets)):
            return route
        ends = (source,) if source == target else (source, target)
        return self._add(key, ends, uses_sockets, Pattern.SCATTER, root=0)

    def _add(
        self, key: Hashable, ranks: Sequence[int], sockets: bool, pattern: Pattern, root: int | None
    ) -> Route:
        """`root` is a position in `ranks`. The path is found only once it is needed."""
        cluster = self._cluster
        if sockets:
            find = functools.partial(paths.of_sockets, cluster, ranks)
        elif pattern in STARS:
            is_outward = pattern is Pattern.SCATTER
            find = functools.partial(paths.star, cluster, ranks[root or 0], ranks, is_outward)
        else:
            find = functools.partial(paths.among, cluster, ranks, pattern is Pattern.ALL_TO_ALL)
        placement = paths.placement_of(cluster, ranks)
        route = self._known[key] = Route(self._placements.setdefault(placement, placement), find)
        return route

    def cost(self, route: Route, call: Call) -> Cost:
        call = routes.sending_side(call)
        signature, uses_sockets = call.signature, call.group.traits.uses_sockets
        if route.latest is not None and route.latest[0] is signature and not signature.sends:
            return route.latest[1]
        timing = self._cluster.socket_timing if uses_sockets else self._cluster.timing
        if timing is None:
            time = gloo.duration(signature)
            cost = Cost(time, network=time - gloo.LATENCY)
        else:
            cost = _cost(timing, route.placement, self._load(call, route.placement.ranks))
        route.latest = signature, cost
        return cost

    def _load(self, call: Call, ranks: int) -> Load:
        signature, operation = call.signature, OPERATIONS[call.signature.kind]
        if signature.pickled:
            return operation.load(0, ranks)
        if call.site.api == "all_gather" and len(signature.shapes) > 1:  # uneven, and so listed
            return Load(operation.pattern, signature.nbytes)
        if not operation.has_splits:
            return operation.load(signature.nbytes, ranks)
        if len(set(signature.sends)) <= 1 and signature.sends == signature.receives:
            return Load(operation.pattern, sum(signature.sends))
        sizes = max(signature.sends, signature.receives, key=sum)
        node_of, members = self._cluster.node_of, call.group.members
        home = node_of(call.rank)
        to_other_nodes = sum(
            size for rank, size in zip(members, sizes, strict=False) if node_of(rank) != home
        )
        moved = sum(sizes) - sizes[call.position]
        return Load(operation.pattern, moved * ranks // max(ranks - 1, 1), to_other_nodes)
