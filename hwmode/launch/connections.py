"""The connections between the coordinator and its supervisors."""

from __future__ import annotations

import hmac
import secrets
import socket
import struct
from typing import NamedTuple

from emulator.hosts.process.channel import Channel

ADDRESS_VARIABLE = "DRYRANK_COORDINATOR"

_HANDSHAKE_TIMEOUT = 5
_IO_TIMEOUT = 60  # for the rest of a message that has begun


class CoordinatorAddress(NamedTuple):
    host: str
    port: int
    token: str  # nothing is unpickled from a peer that does not know it

    def __str__(self) -> str:
        return f"{self.host} {self.port} {self.token}"

    @classmethod
    def parse(cls, text: str) -> CoordinatorAddress:
        host, port, token = text.split()
        return cls(host, int(port), token)


class WorkerConnection(Channel):
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _IO_TIMEOUT, 0))
        fd = connection.detach()
        super().__init__(fd, fd)

    def fileno(self) -> int:
        return self.fds[0]


def listen(host: str, port: int = 0) -> socket.socket:
    """Listens only on loopback if `host` is a loopback address, and otherwise everywhere."""
    if host.startswith("127."):
        return socket.create_server((host, port), backlog=socket.SOMAXCONN)
    if host == "localhost":
        return listen("127.0.0.1", port)
    is_dual_stack = socket.has_dualstack_ipv6() and host != "::1"
    family = socket.AF_INET6 if is_dual_stack or host == "::1" else socket.AF_INET
    interface = host if host == "::1" else ""
    return socket.create_server(
        (interface, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual_stack
    )


class CoordinatorServer:
    """Accepts the connections of supervisors that know the token."""

    def __init__(self, host: str) -> None:
        self._socket = listen(host)
        self.address = CoordinatorAddress(
            host, self._socket.getsockname()[1], secrets.token_hex(16)
        )

    def accept(self, seconds: float) -> WorkerConnection | None:
        self._socket.settimeout(seconds)
        try:
            connection, _ = self._socket.accept()
        except TimeoutError:
            return None
        token = self.address.token.encode()
        with connection:
            try:
                connection.settimeout(_HANDSHAKE_TIMEOUT)
                knows_token = hmac.compare_digest(connection.recv(len(token)), token)
            except OSError:
                return None
            return WorkerConnection(connection) if knows_token else None

    def close(self) -> None:
        self._socket.close()


def connect(address: CoordinatorAddress) -> WorkerConnection:
    connection = socket.create_connection(address[:2], _IO_TIMEOUT)
    connection.sendall(address.token.encode())
    return WorkerConnection(connection)
