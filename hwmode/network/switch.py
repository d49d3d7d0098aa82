"""The switch, which passes IP packets between the hosts unless a fault is in the way.

Nothing tells a sender that its packets do not arrive. Those of an outage that will end are kept,
and delivered when it does. TCP would send them again, but after pauses that double, and that no
time scale shortens.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import os
import select
import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv4Address
from time import monotonic_ns
from typing import NamedTuple

from emulator.hosts.process.channel import Channel
from emulator.model.units import MILLISECOND, SECOND
from hwmode.network.addresses import INTERFACES, STORES, Lane, address_of
from hwmode.network.impairments import Impairment, Way
from hwmode.network.namespaces import MTU, Host

_STORES = int(IPv4Address(STORES))
_ADDRESSES, _ADDRESSES_AT = struct.Struct("!II"), 12  # the source and the target
_TCP_HEADER = struct.Struct("!HH9xB")  # the two ports, and the flags
_SYN, _ACK = 0x02, 0x10
_MOST_HELD = 256 << 20  # bytes; TCP stops long before, but other senders may not
_LONGEST_DRAIN = 50 * MILLISECOND


class StartAttempt(NamedTuple):
    """Removes all impairments, and sets the clock."""

    origin: int  # of the job's time, on the monotonic clock
    time_scale: float


class _Packet(NamedTuple):
    way: Way
    device: int  # of its target
    data: bytes


class Switch:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        self._host_at = {
            address_of(host, lane): (host, lane)
            for host in range(len(hosts))
            for lane in INTERFACES
        }
        self._senders = {fd: n for n, host in enumerate(hosts) for fd in host.devices.values()}
        self._poller = select.poll()
        for fd in self._senders:
            self._poller.register(fd, select.POLLIN)
        self._servers: dict[tuple[int, int, int], int] = {}  # by client, and the two ports
        self._clock = StartAttempt(monotonic_ns(), 1)
        self._impairments: list[Impairment] = []
        self._held: list[tuple[int, int, bool, _Packet]] = []  # a heap, by when each goes on
        self._held_bytes, self._order = 0, itertools.count()

    def serve(self, channel: Channel) -> None:
        """Takes StartAttempt and Impairment, and answers each once it holds. Ends with EOFError."""
        self._poller.register(channel.fd, select.POLLIN)
        while True:
            self._release_due_packets()
            wait = (self._held[0][0] - self._now()) * self._clock.time_scale if self._held else None
            self._pass_packets(wait and min(max(wait, 0), SECOND) / MILLISECOND)
            if channel.poll(0):
                self._execute(channel.receive())
                channel.send(None)

    def _execute(self, command: StartAttempt | Impairment) -> None:
        if isinstance(command, StartAttempt):
            self._clock, self._impairments, self._held, self._held_bytes = command, [], [], 0
            return
        # What was sent before the fault is across, however late this process gets to run.
        until = monotonic_ns() + _LONGEST_DRAIN
        while self._pass_packets(0) and monotonic_ns() < until:
            pass
        self._impairments.append(command)

    def _now(self) -> int:
        return round((monotonic_ns() - self._clock.origin) / self._clock.time_scale)

    def _pass_packets(self, milliseconds: float | None) -> bool:
        """Returns whether there were any."""
        devices = [fd for fd, _ in self._poller.poll(milliseconds) if fd in self._senders]
        for fd in devices:
            if packet := self._route(self._senders[fd], os.read(fd, MTU)):
                self._admit(packet, self._now())
        return bool(devices)

    def _route(self, sender: int, data: bytes) -> _Packet | None:
        if data[0] >> 4 != 4:
            return None
        source, target = _ADDRESSES.unpack_from(data, _ADDRESSES_AT)
        if target in self._host_at:
            receiver, lane = self._host_at[target]
            return _Packet(Way(sender, receiver, lane), self._hosts[receiver].devices[lane], data)
        # For a store, the source moves as far as the target does, the other way. That keeps the
        # checksums right, and the same sum leads the answer back.
        if target == _STORES:
            real = address_of(self._server_for(sender, data), Lane.SOCKETS)
        else:
            real = source + target - _STORES
        if real not in self._host_at:
            return None
        receiver, lane = self._host_at[real]
        moved = bytearray(data)
        _ADDRESSES.pack_into(moved, _ADDRESSES_AT, source + target - real, real)
        way = Way(sender, receiver, Lane.STORES)
        return _Packet(way, self._hosts[receiver].devices[lane], bytes(moved))

    def _server_for(self, client: int, data: bytes) -> int:
        """If nobody listens, the client's own host refuses the connection."""
        header = (data[0] & 0xF) * 4
        if data[9] != socket.IPPROTO_TCP or len(data) < header + _TCP_HEADER.size:
            return client
        own_port, port, flags = _TCP_HEADER.unpack_from(data, header)
        if flags & (_SYN | _ACK) == _SYN:
            hosts = self._hosts
            launcher_first = len(hosts) - 1, client, *range(len(hosts))
            listening = (host for host in launcher_first if hosts[host].listens_on(port))
            self._servers[client, own_port, port] = next(listening, client)
        return self._servers.get((client, own_port, port), client)

    def _admit(self, packet: _Packet, now: int) -> None:
        way, impairments = packet.way, self._impairments
        reopens = max((each.reopens_at(way, now) for each in impairments), default=now)
        if reopens > now:
            self._hold(packet, reopens, is_admitted=False)
        elif transit := sum(each.transit_time(way, len(packet.data), now) for each in impairments):
            self._hold(packet, now + transit, is_admitted=True)
        else:
            _deliver(packet)

    def _hold(self, packet: _Packet, until: float, is_admitted: bool) -> None:
        if until < math.inf and self._held_bytes < _MOST_HELD:
            self._held_bytes += len(packet.data)
            heapq.heappush(self._held, (math.ceil(until), next(self._order), is_admitted, packet))

    def _release_due_packets(self) -> None:
        now = self._now()
        while self._held and self._held[0][0] <= now:
            due, _, is_admitted, packet = heapq.heappop(self._held)
            self._held_bytes -= len(packet.data)
            if is_admitted:
                _deliver(packet)
            else:
                self._admit(packet, due)  # not `now`, by which a flap may be down again


def _deliver(packet: _Packet) -> None:
    with contextlib.suppress(OSError):  # a rank may have taken its interface down
        os.write(packet.device, packet.data)
