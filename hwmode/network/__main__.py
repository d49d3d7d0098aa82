"""The process that holds a run's namespaces and is their switch, until its stdin closes."""

from __future__ import annotations

import contextlib
import resource
import socket
import sys

from emulator.hosts.process.channel import Channel
from hwmode.network import namespaces
from hwmode.settings import LOOPBACK


def main(ranks: int) -> None:
    """Sends the namespaces and a listener in the launcher's, or a string that says why not."""
    channel = Channel(0)
    with contextlib.suppress(ValueError):  # each host takes five descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        namespaces.leave_the_hosts_network()
        hosts = [namespaces.Host(number) for number in range(ranks + 1)]
    except OSError as error:
        channel.send(": ".join(filter(None, (error.filename, error.strerror))))
        return
    # Late, as NumPy starts threads, and a process with threads cannot make a user namespace.
    from hwmode.network.switch import Switch

    channel.send([host.namespace for host in hosts])
    with socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN) as listener:
        socket.send_fds(control := socket.socket(fileno=0), [b"."], [listener.fileno()])
        control.detach()
    Switch(hosts).serve(channel)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        main(int(sys.argv[1]))
