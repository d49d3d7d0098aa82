"""The addresses in a run's own network, and the variables that make the backends use it.

Its hosts are numbered: the ranks first, and then the launcher.
"""

from __future__ import annotations

import enum
from ipaddress import IPv4Address

NETMASK = "255.255.0.0"
# No host has this address. The switch hands a connection to whichever host listens on its port.
STORES = "198.18.192.0"


class Lane(enum.Enum):
    """The kinds of traffic that take different ways through a cluster."""

    SOCKETS = enum.auto()  # Gloo's
    RAILS = enum.auto()  # NCCL's and UCC's
    STORES = enum.auto()


INTERFACES = {Lane.SOCKETS: "socket0", Lane.RAILS: "rail0"}
# From the range that is reserved for benchmarks, where no name server is to be expected.
_FIRST = {Lane.SOCKETS: int(IPv4Address("198.18.0.1")), Lane.RAILS: int(IPv4Address("198.19.0.1"))}


def address_of(host: int, lane: Lane) -> int:
    return _FIRST[lane] + host


def socket_variables(rank: int, has_gpus: bool) -> dict[str, str]:
    """Shared memory, NVLink and InfiniBand would all go round the switch."""
    rail = INTERFACES[Lane.RAILS]
    return {
        "GLOO_SOCKET_IFNAME": INTERFACES[Lane.SOCKETS],
        "GLOO_DEVICE_TRANSPORT": "TCP",
        "NCCL_SOCKET_IFNAME": rail,
        "NCCL_SOCKET_FAMILY": "AF_INET",
        "NCCL_NET": "Socket",
        "NCCL_HOSTID": f"dryrank-{rank}",
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_MNNVL_ENABLE": "0",
        "UCC_TLS": "^cuda,mlx5,sharp,shm",
        "UCX_TLS": "tcp,self,cuda_copy" if has_gpus else "tcp,self",
        "UCX_NET_DEVICES": rail,
    }
