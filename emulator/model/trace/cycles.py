"""Finds cycles in large graphs that usually have none."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

N = TypeVar("N", bound=Hashable)
Edges = Mapping[N, Collection[N]]


def cycles(edges: Edges[N]) -> list[set[N]]:
    """Returns the strongly connected components that hold a cycle, in a deterministic order."""
    # Removing the nodes that no cycle leads to costs a tenth of building a networkx graph.
    in_degree = Counter(itertools.chain.from_iterable(edges.values()))
    removed = [node for node in edges if node not in in_degree]
    for node in removed:
        for target in edges.get(node, ()):
            in_degree[target] = left = in_degree[target] - 1
            if not left:
                removed.append(target)
    rest = {node: edges[node] for node, left in in_degree.items() if left and node in edges}
    if not rest:
        return []
    import networkx as nx  # late, because it takes longer to import than a healthy run takes

    graph: nx.DiGraph[N] = nx.DiGraph()
    graph.add_edges_from((node, target) for node, targets in rest.items() for target in targets)
    return [
        component
        for component in nx.strongly_connected_components(graph)
        if len(component) > 1 or any(node in rest.get(node, ()) for node in component)
    ]


def reached(edges: Edges[N], starts: Iterable[N]) -> set[N]:
    """Returns the nodes that can be reached from `starts`, including those."""
    found = set(starts)
    frontier = list(found)
    for node in frontier:
        for target in edges.get(node, ()):
            if target not in found:
                found.add(target)
                frontier.append(target)
    return found
