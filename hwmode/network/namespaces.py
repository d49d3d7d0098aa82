"""Making and entering network namespaces. They have no names, and last only while they are held."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from hwmode.network.addresses import INTERFACES, NETMASK, address_of

# From Linux's headers.
_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
_MS_REC, _MS_SLAVE = 0x4000, 0x80000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI, _IFF_UP = 0x400454CA, 0x1, 0x1000, 0x1
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK, _SIOCSIFMTU = 0x8914, 0x8916, 0x891C, 0x8922
_CAPABILITY_VERSION_3 = 0x20080522
_TCP_LISTEN = "0A"

MTU = 65520  # the switch pays for each packet, and not for its size
_DEVICE_LIST = "/sys/class/net"


def _call(function: str, *args: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), function)


def leave_the_hosts_network() -> None:
    """Without the privilege, it also moves to a user namespace, in which it keeps its own ids."""
    try:
        _call("unshare", _CLONE_NEWNET)
    except PermissionError:
        uid, gid = os.geteuid(), os.getegid()
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)


class Namespace(NamedTuple):
    """A network namespace, by the process and the descriptor that hold it."""

    pid: int
    fd: int

    def enter(self) -> None:
        """The process must have one thread. Its children may then enter the run's other ones."""
        with open(f"/proc/{self.pid}/fd/{self.fd}") as network:
            if self._has_another_owner():
                with open(f"/proc/{self.pid}/ns/user") as owner:
                    _call("setns", owner.fileno(), _CLONE_NEWUSER)
            _call("setns", network.fileno(), _CLONE_NEWNET)
        # No name server is in reach, and torch warns whenever it cannot ask for an address's name.
        with contextlib.suppress(AttributeError):  # only glibc has this
            _call("__nss_configure_lookup", b"hosts", b"files")

    def _has_another_owner(self) -> bool:
        own = "/proc/self/ns/user"
        return os.path.exists(own) and not os.path.samefile(own, f"/proc/{self.pid}/ns/user")

    def enter_as_a_rank(self) -> None:
        """Entering a user namespace grants capabilities, with which files' modes would not hold."""
        self.enter()
        with contextlib.suppress(OSError):
            _list_own_devices()
        if os.geteuid() != 0:
            header, none = struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24)
            _call("capset", ctypes.create_string_buffer(header), none)


def _list_own_devices() -> None:
    """UCX looks for interfaces in sysfs, which goes on showing the host's."""
    _call("unshare", _CLONE_NEWNS)
    _call("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_SLAVE), None)
    virtual_device = os.path.realpath(f"{_DEVICE_LIST}/lo")
    _call("mount", b"none", _DEVICE_LIST.encode(), b"tmpfs", ctypes.c_ulong(0), None)
    for name in ("lo", *INTERFACES.values()):
        os.symlink(virtual_device, f"{_DEVICE_LIST}/{name}")


class Host:
    """A new namespace, whose only way out is through this process, which is left inside it."""

    def __init__(self, number: int) -> None:
        _call("unshare", _CLONE_NEWNET)
        self.namespace = Namespace(os.getpid(), os.open("/proc/self/ns/net", os.O_RDONLY))
        # These go on showing the namespace in which they were opened.
        tables = (Path("/proc/self/net", name) for name in ("tcp", "tcp6"))
        self._socket_tables = [table.open() for table in tables if table.exists()]
        _configure(_SIOCSIFFLAGS, "lo", struct.pack("H", _IFF_UP))
        self.devices = {
            lane: _add_device(name, address_of(number, lane)) for lane, name in INTERFACES.items()
        }

    def listens_on(self, port: int) -> bool:
        """Only a listener on all addresses counts, as a store's is."""
        for table in self._socket_tables:
            table.seek(0)
            for _, local, _, state, *_ in map(str.split, table.read().splitlines()):
                if state == _TCP_LISTEN and local.lstrip("0") == f":{port:04X}":
                    return True
        return False


def _request(interface: str, value: bytes) -> bytes:
    return struct.pack("16s24s", interface.encode(), value)


def _configure(command: int, interface: str, value: bytes) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, command, _request(interface, value))


def _add_device(name: str, address: int) -> int:
    """Returns the descriptor at which the interface's IP packets come out and go in."""
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(fd, _TUNSETIFF, _request(name, struct.pack("H", _IFF_TUN | _IFF_NO_PI)))
    with contextlib.suppress(OSError):  # the switch carries only IPv4
        Path(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6").write_text("1")
    family = struct.pack("HH", socket.AF_INET, 0)
    _configure(_SIOCSIFADDR, name, family + address.to_bytes(4, "big"))
    _configure(_SIOCSIFNETMASK, name, family + socket.inet_aton(NETMASK))
    _configure(_SIOCSIFMTU, name, struct.pack("i", MTU))
    _configure(_SIOCSIFFLAGS, name, struct.pack("H", _IFF_UP))
    return fd
