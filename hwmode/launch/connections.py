"""The connections between the coordinator and its supervisors."""

from __future__ import annotations

import hmac
import secrets
import socket
import struct

from emulator.hosts.process.channel import Channel
from hwmode.settings import LOOPBACK

ADDRESS_VARIABLE = "DRYRANK_COORDINATOR"

_HANDSHAKE_TIMEOUT = 5
_IO_TIMEOUT = 60  # for the rest of a message that has begun


class WorkerConnection(Channel):
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _IO_TIMEOUT, 0))
        super().__init__(connection.detach())

    def fileno(self) -> int:
        return self.fd


def listen(host: str, port: int = 0) -> socket.socket:
    """Listens only on loopback if `host` is a loopback address, and otherwise everywhere."""
    host = LOOPBACK if host == "localhost" else host
    is_loopback = host.startswith("127.") or host == "::1"
    is_dual_stack = not is_loopback and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or host == "::1" else socket.AF_INET
    address = host if is_loopback else "", port
    return socket.create_server(
        address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual_stack
    )


class CoordinatorServer:
    """Accepts only supervisors that know its token, since their messages are unpickled."""

    def __init__(self, host: str, listener: socket.socket | None = None) -> None:
        self._socket, self._token = listener or listen(host), secrets.token_hex(16)
        self.address = f"{host} {self._socket.getsockname()[1]} {self._token}"

    def accept(self, seconds: float) -> WorkerConnection | None:
        self._socket.settimeout(seconds)
        try:
            connection, _ = self._socket.accept()
        except TimeoutError:
            return None
        token = self._token.encode()
        with connection:
            try:
                connection.settimeout(_HANDSHAKE_TIMEOUT)
                knows_token = hmac.compare_digest(connection.recv(len(token)), token)
            except OSError:
                return None
            return WorkerConnection(connection) if knows_token else None

    def close(self) -> None:
        self._socket.close()


def connect(address: str) -> WorkerConnection:
    """Takes the address of a CoordinatorServer."""
    host, port, token = address.split()
    connection = socket.create_connection((host, int(port)), _IO_TIMEOUT)
    connection.sendall(token.encode())
    return WorkerConnection(connection)
