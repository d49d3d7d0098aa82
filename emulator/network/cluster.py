"""A cluster's shape. It is regular, so where a part sits is a matter of arithmetic."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from emulator.network import hardware
from emulator.network.hardware import Timing


class Tier(enum.IntEnum):
    LOCAL = 0  # a GPU and its node's NVSwitch or PCIe switch
    FEED = 1  # a NIC and a GPU, or without NVLink the PCIe switch
    NIC = 2  # a NIC and its leaf
    UPLINK = 3  # a leaf and all the spines, over which its traffic is spread


def link(tier: Tier, index: int) -> int:
    """Links are numbers, as a large world has a million. The next one up is the way back."""
    return (index * len(Tier) + tier) * 2


def tier_of(link: int) -> tuple[Tier, int]:
    """The tier of a link, and its index there."""
    index, tier = divmod(link // 2, len(Tier))
    return Tier(tier), index


@dataclass(frozen=True)
class Cluster:
    """GPUs and NICs are numbered through, node by node."""

    nodes: int
    ranks_per_node: int
    gpus_per_node: int
    nics_per_node: int
    nic: float  # its line rate
    timing: Timing  # of NCCL and UCC
    gloo: Timing | None = None  # only if it has been fitted
    nodes_per_leaf: int = 32
    rails: bool = True  # each of a node's NICs goes to another leaf
    spines: int = 4
    oversubscription: float = 1
    guesses: tuple[str, ...] = ()  # to tell the user, if they come to matter
    written: Mapping[str, Any] | None = field(
        default=None, compare=False
    )  # as `--cluster` takes it

    @property
    def hub(self) -> str:
        return "nvswitch" if self.timing.has_nvlink else "pcie"

    @property
    def _leaves_per_pod(self) -> int:
        return self.nics_per_node if self.rails else 1

    @property
    def leaves(self) -> int:
        return -(-self.nodes // self.nodes_per_leaf) * self._leaves_per_pod

    @property
    def uplink_capacity(self) -> float:
        """Of one leaf, in NICs."""
        nics = min(self.nodes, self.nodes_per_leaf) * self.nics_per_node // self._leaves_per_pod
        return nics / self.oversubscription

    def node_of(self, rank: int) -> int:
        # A program that spawns has one node, and may start any number of ranks on it.
        return rank // self.ranks_per_node if self.nodes > 1 else 0

    def gpu_of(self, rank: int) -> int:
        node = self.node_of(rank)
        return node * self.gpus_per_node + rank - node * self.ranks_per_node

    def ranks_on(self, gpus: range) -> range:
        """The GPUs are of one node."""
        node, first = divmod(gpus.start, self.gpus_per_node)
        base, last = node * self.ranks_per_node, min(first + len(gpus), self.ranks_per_node)
        return range(base + first, base + last)

    def gpus_in(self, node: int) -> range:
        return range(node * self.gpus_per_node, (node + 1) * self.gpus_per_node)

    def nics_in(self, node: int) -> range:
        return range(node * self.nics_per_node, (node + 1) * self.nics_per_node)

    def nics_of(self, gpu: int) -> range:
        """A GPU has several to itself, or shares one with its neighbours."""
        first = gpu * self.nics_per_node // self.gpus_per_node
        return range(first, max((gpu + 1) * self.nics_per_node // self.gpus_per_node, first + 1))

    def gpus_of(self, nic: int) -> range:
        last = -(-(nic + 1) * self.gpus_per_node // self.nics_per_node)
        return range(min(-(-nic * self.gpus_per_node // self.nics_per_node), last - 1), last)

    def feed(self, gpu: int, nic: int) -> int:
        """The link by which a GPU's traffic comes to one of its NICs."""
        has_its_own = self.timing.has_nvlink and self.gpus_per_node > self.nics_per_node
        return link(Tier.FEED, gpu if has_its_own else nic)

    def leaf_of(self, nic: int) -> int:
        node, rail = divmod(nic, self.nics_per_node)
        pod = node // self.nodes_per_leaf
        return pod * self.nics_per_node + rail if self.rails else pod

    def nics_under(self, leaf: int) -> range:
        pod, rail = divmod(leaf, self._leaves_per_pod)
        first, last = pod * self.nodes_per_leaf, min((pod + 1) * self.nodes_per_leaf, self.nodes)
        size = self.nics_per_node
        return range(first * size + rail, last * size, self._leaves_per_pod)


def usual_cluster(world: int, nodes: int) -> Cluster:
    """Where nothing more is said: a GPU and a NIC for each rank."""
    gpu, each = hardware.GPUS[hardware.DEFAULT_GPU], world // nodes
    timing = hardware.timing_of(gpu, hardware.FABRICS[hardware.DEFAULT_FABRIC], gpu.nic)
    return Cluster(nodes, each, each, each, gpu.nic, timing)
