"""The parts of a cluster by name: which links each stands for, and who sits behind it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from emulator.network.cluster import Cluster, Tier, link, tier_of


class NoSuchPart(ValueError):
    pass


class Part(NamedTuple):
    name: str
    links: frozenset[int]
    ranks: tuple[int, ...]  # behind it; nobody is behind a spine
    rate: float  # of each of its links


def gpu_name(cluster: Cluster, gpu: int) -> str:
    return "node{}/gpu{}".format(*divmod(gpu, cluster.gpus_per_node))


def nic_name(cluster: Cluster, nic: int) -> str:
    return "node{}/nic{}".format(*divmod(nic, cluster.nics_per_node))


def _with_nics(cluster: Cluster, name: str, nics: Iterable[int], *more: int) -> Part:
    links = frozenset([*(link(Tier.NIC, nic) for nic in nics), *more])
    ranks = {rank for nic in nics for rank in cluster.ranks_on(cluster.gpus_of(nic))}
    return Part(name, links, tuple(sorted(ranks)), cluster.nic)


def nic(cluster: Cluster, number: int) -> Part:
    return _with_nics(cluster, nic_name(cluster, number), [number])


def node(cluster: Cluster, number: int) -> Part:
    """As the others see it: what stays within the node does not cross it."""
    return _with_nics(cluster, f"node{number}", cluster.nics_in(number))


def leaf(cluster: Cluster, number: int) -> Part:
    uplink = link(Tier.UPLINK, number)
    return _with_nics(cluster, f"leaf{number}", cluster.nics_under(number), uplink)


def spine(cluster: Cluster, number: int) -> Part:
    links = frozenset(link(Tier.UPLINK, each) for each in range(cluster.leaves))
    return Part(f"spine{number}", links, (), cluster.nic)


def hub(cluster: Cluster, number: int) -> Part:
    gpus, name = cluster.gpus_in(number), f"node{number}/{cluster.hub}"
    links = frozenset(link(Tier.LOCAL, gpu) for gpu in gpus)
    return Part(name, links, tuple(cluster.ranks_on(gpus)), cluster.timing.local_bandwidth)


class Address(NamedTuple):
    """A name, taken apart and checked."""

    kind: str
    number: int  # through the cluster; for a hub, its node's
    name: str


_NAME = re.compile(r"(?:node(?P<node>\d{1,9})[/:.]?)?(?P<kind>[a-z]+)(?P<number>\d{1,9})?")
_EXAMPLES = "node0/gpu1, node0/nic1, node0/{hub}, leaf0 and spine0"


def address(cluster: Cluster, text: str) -> Address:
    found = _NAME.fullmatch(re.sub(r"[\s_-]", "", text.lower()))
    kind, is_in_a_node = (found["kind"], found["node"] is not None) if found else ("", False)
    counts = {"gpu": cluster.gpus_per_node, "nic": cluster.nics_per_node}
    if not is_in_a_node:
        counts = {"leaf": cluster.leaves, "spine": cluster.spines * (cluster.leaves > 1)}
    is_hub = is_in_a_node and kind == cluster.hub
    if found is None or not (is_hub or kind in counts) or is_hub != (found["number"] is None):
        examples = _EXAMPLES.format(hub=cluster.hub)
        raise NoSuchPart(f"unknown part {text[:60]!r}; parts have names such as {examples}")
    home = _within("node", int(found["node"] or 0), cluster.nodes, "")
    prefix = f"node{home}/" * is_in_a_node
    if is_hub:
        return Address(kind, home, prefix + kind)
    number = _within(kind, int(found["number"]), counts[kind], prefix)
    return Address(kind, home * counts[kind] + number, f"{prefix}{kind}{number}")


def _within(kind: str, number: int, count: int, prefix: str) -> int:
    if number < count:
        return number
    if not count:
        raise NoSuchPart(f"there is no {kind}{number}: one leaf joins all the nodes")
    there_are = f"only {kind}0" if count == 1 else f"{kind}0 to {kind}{count - 1}"
    where = prefix.rstrip("/") or "the cluster"
    raise NoSuchPart(f"there is no {prefix}{kind}{number}: {where} has {there_are}")


def named_nic(cluster: Cluster, text: str) -> Part:
    found = address(cluster, text)
    if found.kind != "nic":
        raise NoSuchPart(f"{found.name} is no NIC; those have names such as node0/nic0")
    return nic(cluster, found.number)


def named_switch(cluster: Cluster, text: str) -> Part:
    found, switches = address(cluster, text), {"leaf": leaf, "spine": spine, cluster.hub: hub}
    if found.kind not in switches:
        raise NoSuchPart(f"{found.name} is no switch; name a leaf, a spine or node0/{cluster.hub}")
    return switches[found.kind](cluster, found.number)


def named_link(cluster: Cluster, one: str, other: str) -> Part:
    from emulator.network.graph import graph_of  # late, as networkx is slow to import

    ends = [address(cluster, text) for text in (one, other)]
    graph = graph_of(cluster, {_node_near(cluster, end) for end in ends})
    near, far = (end.name for end in sorted(ends, key=lambda end: graph.degree[end.name]))
    if not graph.has_edge(near, far):
        others = list(graph[near])
        listed = ", ".join(others[:5]) + ", ..." * (len(others) > 5)
        raise NoSuchPart(f"no link joins {near} and {far}; {near} has links to {listed}")
    edge = graph.edges[near, far]
    rate = cluster.nic if edge["kind"] == "network" else edge["bandwidth"] / 1e9
    name = f"the link between {ends[0].name} and {ends[1].name}"
    return Part(name, frozenset([edge["link"]]), _behind(cluster, edge["link"]), rate)


def _node_near(cluster: Cluster, end: Address) -> int:
    if end.kind == "leaf":
        return cluster.nics_under(end.number)[0] // cluster.nics_per_node
    per_node = {"gpu": cluster.gpus_per_node, "nic": cluster.nics_per_node, cluster.hub: 1}
    return end.number // per_node[end.kind] if end.kind in per_node else 0


def _is_a_gpus(cluster: Cluster, number: int) -> bool:
    tier, index = tier_of(number)
    return tier is Tier.LOCAL or number == cluster.feed(index, -1)


def _behind(cluster: Cluster, number: int) -> tuple[int, ...]:
    tier, index = tier_of(number)
    if _is_a_gpus(cluster, number):
        return tuple(cluster.ranks_on(range(index, index + 1)))
    return (leaf if tier is Tier.UPLINK else nic)(cluster, index).ranks


def around(cluster: Cluster, links: Collection[int]) -> Iterator[Part]:
    """The NICs, nodes and switches that these links belong to."""
    by_tier: dict[Tier, list[int]] = {tier: [] for tier in Tier}
    for tier, index in map(tier_of, sorted(links)):
        by_tier[tier].append(index)
    nics, gpus = by_tier[Tier.NIC], by_tier[Tier.LOCAL]
    yield from (nic(cluster, number) for number in nics)
    if cluster.nics_per_node > 1:
        yield from (node(cluster, it) for it in sorted({n // cluster.nics_per_node for n in nics}))
    yield from (hub(cluster, it) for it in sorted({gpu // cluster.gpus_per_node for gpu in gpus}))
    yield from (leaf(cluster, it) for it in sorted(set(map(cluster.leaf_of, nics))))
    if by_tier[Tier.UPLINK]:
        yield spine(cluster, 0)._replace(name="the spines")


def in_front_of(cluster: Cluster, ranks: Collection[int]) -> Part | None:
    """The one part that these ranks sit behind, if nobody else does."""
    first = min(ranks)
    its_nic = cluster.nics_of(cluster.gpu_of(first))[0]
    for part in (
        node(cluster, cluster.node_of(first)),
        nic(cluster, its_nic),
        leaf(cluster, cluster.leaf_of(its_nic)),
    ):
        if set(part.ranks) == set(ranks):
            return part
    return None
