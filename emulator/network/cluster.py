"""A cluster's shape. The shape is regular, so arithmetic gives the position of every part."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from emulator.network import hardware
from emulator.network.hardware import Gpu, Timing


class Tier(enum.IntEnum):
    """The levels of links, each described by what its links join."""

    LOCAL = 0  # a GPU and its node's NVSwitch or PCIe switch
    PCIE = 1  # a NIC and a GPU or, without NVLink, the PCIe switch
    NIC = 2  # a NIC and its leaf
    UPLINK = 3  # a leaf and all the spines, over which its traffic is spread


def link(tier: Tier, index: int) -> int:
    """Returns a link's number. That number plus one is the same link in the other direction.

    Links are numbers and not objects because a large cluster has a million of them.
    """
    return (index * len(Tier) + tier) * 2


def tier_of(link: int) -> tuple[Tier, int]:
    """Returns the tier of a link, and the link's index within that tier."""
    index, tier = divmod(link // 2, len(Tier))
    return Tier(tier), index


@dataclass(frozen=True)
class Cluster:
    """GPUs and NICs are numbered across the whole cluster, node by node."""

    nodes: int
    ranks_per_node: int
    gpus_per_node: int
    nics_per_node: int
    nic: float  # a NIC's line rate
    timing: Timing  # of the backends that use the GPUs' links
    socket_timing: Timing | None = None  # known only if it has been fitted to measurements
    gpu: Gpu = hardware.GPUS[hardware.DEFAULT_GPU].gpu
    nodes_per_leaf: int = 32
    rails: bool = True  # each of a node's NICs goes to a different leaf
    spines: int = 4
    oversubscription: float = 1
    in_use: tuple[int, ...] | None = None  # the nodes that have ranks, if some are missing
    assumptions: tuple[str, ...] = ()  # assumptions that the user is told of once they affect a run
    # The description that the cluster was built from, in the form that `--cluster` takes.
    written: Mapping[str, Any] | None = field(default=None, compare=False)

    @property
    def local_switch(self) -> str:
        return "nvswitch" if self.timing.has_nvlink else "pcie"

    @property
    def _leaves_per_pod(self) -> int:
        return self.nics_per_node if self.rails else 1

    @property
    def leaves(self) -> int:
        return -(-self.nodes // self.nodes_per_leaf) * self._leaves_per_pod

    @property
    def spines_in_use(self) -> int:
        return self.spines if self.leaves > 1 else 0

    @property
    def has_pcie_link_per_gpu(self) -> bool:
        """Whether GPUs that share a NIC each reach it by a link of their own."""
        return self.timing.has_nvlink and self.gpus_per_node > self.nics_per_node

    @property
    def uplink_capacity(self) -> float:
        """How many NICs at full rate one leaf's uplinks can carry."""
        nics = min(self.nodes, self.nodes_per_leaf) * self.nics_per_node // self._leaves_per_pod
        return nics / self.oversubscription

    def node_of(self, rank: int) -> int:
        # A program that spawns has one node, and may start any number of ranks on it.
        place = rank // self.ranks_per_node if self.nodes > 1 else 0
        return place if self.in_use is None else self.in_use[place]

    def gpu_of(self, rank: int) -> int:
        local = rank % self.ranks_per_node if self.nodes > 1 else rank
        return self.node_of(rank) * self.gpus_per_node + local

    def ranks_on(self, gpus: range) -> range:
        """Returns the ranks that use these GPUs, which must be in one node."""
        node, first = divmod(gpus.start, self.gpus_per_node)
        if self.in_use is not None:
            if node not in self.in_use:
                return range(0)
            node = self.in_use.index(node)
        base, last = node * self.ranks_per_node, min(first + len(gpus), self.ranks_per_node)
        return range(base + first, base + last)

    def gpus_in(self, node: int) -> range:
        return range(node * self.gpus_per_node, (node + 1) * self.gpus_per_node)

    def nics_in(self, node: int) -> range:
        return range(node * self.nics_per_node, (node + 1) * self.nics_per_node)

    def nics_of(self, gpu: int) -> range:
        """A GPU has several NICs to itself, or shares one with its neighbours."""
        first = gpu * self.nics_per_node // self.gpus_per_node
        return range(first, max((gpu + 1) * self.nics_per_node // self.gpus_per_node, first + 1))

    def gpus_of(self, nic: int) -> range:
        last = -(-(nic + 1) * self.gpus_per_node // self.nics_per_node)
        return range(min(-(-nic * self.gpus_per_node // self.nics_per_node), last - 1), last)

    def gpu_name(self, gpu: int) -> str:
        return "node{}/gpu{}".format(*divmod(gpu, self.gpus_per_node))

    def nic_name(self, nic: int) -> str:
        return "node{}/nic{}".format(*divmod(nic, self.nics_per_node))

    def pcie_link(self, gpu: int, nic: int) -> int:
        """Returns the link that carries a GPU's traffic to one of its NICs."""
        return link(Tier.PCIE, gpu if self.has_pcie_link_per_gpu else nic)

    def leaf_of(self, nic: int) -> int:
        node, rail = divmod(nic, self.nics_per_node)
        pod = node // self.nodes_per_leaf
        return pod * self.nics_per_node + rail if self.rails else pod

    def nics_under(self, leaf: int) -> range:
        pod, rail = divmod(leaf, self._leaves_per_pod)
        first, last = pod * self.nodes_per_leaf, min((pod + 1) * self.nodes_per_leaf, self.nodes)
        size = self.nics_per_node
        return range(first * size + rail, last * size, self._leaves_per_pod)


def default_cluster(world: int, nodes: int) -> Cluster:
    """Returns a cluster with one GPU and one NIC for each rank."""
    gpu, per_node = hardware.GPUS[hardware.DEFAULT_GPU], world // nodes
    timing = hardware.timing_of(gpu, hardware.FABRICS[hardware.DEFAULT_FABRIC], gpu.nic)
    return Cluster(nodes, per_node, per_node, per_node, gpu.nic, timing)
