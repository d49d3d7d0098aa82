"""Cycles in large graphs that mostly have none."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

N = TypeVar("N", bound=Hashable)
Edges = Mapping[N, Collection[N]]


def cycles(edges: Edges[N]) -> list[set[N]]:
    """The strongly connected parts that hold a cycle, in an order that repeats."""
    # Peeling off what no cycle leads to costs a tenth of what building a graph does.
    entries = Counter(itertools.chain.from_iterable(edges.values()))
    free = [node for node in edges if node not in entries]
    for node in free:
        for target in edges.get(node, ()):
            entries[target] = left = entries[target] - 1
            if not left:
                free.append(target)
    rest = {node: edges[node] for node, left in entries.items() if left and node in edges}
    if not rest:
        return []
    import networkx as nx  # late, since it takes longer to import than a healthy run takes

    graph: nx.DiGraph[N] = nx.DiGraph()
    graph.add_edges_from((node, target) for node, targets in rest.items() for target in targets)
    parts = nx.strongly_connected_components(graph)
    return [it for it in parts if len(it) > 1 or (node := next(iter(it))) in rest.get(node, ())]


def reached(edges: Edges[N], starts: Iterable[N]) -> set[N]:
    """They themselves included."""
    found = set(starts)
    frontier = list(found)
    for node in frontier:
        for target in edges.get(node, ()):
            if target not in found:
                found.add(target)
                frontier.append(target)
    return found
