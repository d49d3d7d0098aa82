"""The connections between the coordinator and its supervisors."""

from __future__ import annotations

import hmac
import secrets
import socket
import struct
from typing import NamedTuple

from emulator.hosts.process.channel import Channel

ADDRESS_VARIABLE = "DRYRANK_COORDINATOR"

_TIME_TO_GREET = 5
_TIME_TO_GO_ON = 60  # with a message that has begun


class Address(NamedTuple):
    host: str
    port: int
    token: str  # nothing is unpickled from a peer that does not know it

    def __str__(self) -> str:
        return f"{self.host} {self.port} {self.token}"

    @classmethod
    def parse(cls, text: str) -> Address:
        host, port, token = text.split()
        return cls(host, int(port), token)


class Link(Channel):
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _TIME_TO_GO_ON, 0))
        fd = connection.detach()
        super().__init__(fd, fd)

    def fileno(self) -> int:
        return self.fds[0]


def listen(host: str, port: int = 0) -> socket.socket:
    """On loopback alone, if that is how the host is named."""
    if host.startswith("127."):
        return socket.create_server((host, port), backlog=socket.SOMAXCONN)
    if host == "localhost":
        return listen("127.0.0.1", port)
    both = socket.has_dualstack_ipv6() and host != "::1"
    family = socket.AF_INET6 if both or host == "::1" else socket.AF_INET
    where = host if host == "::1" else ""
    return socket.create_server(
        (where, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


class Door:
    """Where supervisors come in."""

    def __init__(self, host: str) -> None:
        self._socket = listen(host)
        self.address = Address(host, self._socket.getsockname()[1], secrets.token_hex(16))

    def admit(self, seconds: float) -> Link | None:
        self._socket.settimeout(seconds)
        try:
            connection, _ = self._socket.accept()
        except TimeoutError:
            return None
        token = self.address.token.encode()
        with connection:
            try:
                connection.settimeout(_TIME_TO_GREET)
                is_ours = hmac.compare_digest(connection.recv(len(token)), token)
            except OSError:
                return None
            return Link(connection) if is_ours else None

    def close(self) -> None:
        self._socket.close()


def dial(address: Address) -> Link:
    connection = socket.create_connection(address[:2], _TIME_TO_GO_ON)
    connection.sendall(address.token.encode())
    return Link(connection)
