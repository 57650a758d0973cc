"""The address on which a worker listens, and who may connect to it. No TensorFlow is imported.

TensorFlow's worker port runs any operation for whoever connects. So workers on one machine listen
on the loopback address. Across hosts each listens on the one address that its peers use, and the
kernel drops the packets of any other host. On its own host, it refuses other users.
"""

import contextlib
import ctypes
import functools
import ipaddress
import os
import socket
import struct
import sys
import textwrap
import time
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

import psutil

from samestep.cluster import settings
from samestep.cluster.topology import Topology
from samestep.errors import InputError, SamestepError

Address = IPv4Address | IPv6Address
_LOOPBACK = IPv4Address("127.0.0.1")

# From linux/filter.h. A socket filter finds the IP header at a negative offset.
_SO_ATTACH_FILTER = 26
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_IP_HEADER = (1 << 32) - 0x100000
_SOURCE_OFFSET = {4: 12, 6: 8}
_KEEP, _DROP = 0xFFFFFFFF, 0
_CONNECTED = "01"  # In /proc/net/tcp. A socket that has been closed is listed as root's.


@dataclass(frozen=True)
class Network:
    own: Address
    port: int
    peers: frozenset[Address]  # The addresses of the job's other hosts.
    endpoints: tuple[tuple[str, int], ...]  # Where this worker finds each worker.

    @property
    def interface(self) -> str:
        return next((name for name, address in _own_addresses() if address == self.own), "lo")

    def bind(self) -> socket.socket:
        """A socket for this worker's port. It refuses strangers from before it listens."""
        listener = socket.socket(_family(self.own))
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if self.peers and settings.network() == "open":
                listener.bind(("", self.port))
                return listener
            if self.peers:
                _drop_all_but(listener, {self.own, *self.peers}, self.own.version)
            listener.bind((str(self.own), self.port))
        except OSError as error:
            listener.close()
            raise SamestepError(
                f"This worker cannot listen on port {self.port} of {self.own}: {error.strerror}. "
                "If another job has the port, end that job or choose another port."
            ) from None
        return listener

    def admits(self, connection: socket.socket) -> bool:
        """Whether it comes from this user, or from another host, whose users are all alike."""
        if settings.network() == "open":
            return True
        with contextlib.suppress(OSError):
            host, port = connection.getpeername()[:2]
            # The kernel's table can skip a row while it changes.
            owners = (_owner(_parse(host), port, self.port) for _ in range(3))
            return _parse(host) in self.peers or os.geteuid() in owners
        return False


@functools.cache
def of(layout: Topology) -> Network:
    if len(layout.addresses) == 1:
        return Network(_LOOPBACK, 0, frozenset(), ())
    if sys.platform != "linux" and settings.network() != "open":
        raise cannot_be_closed()
    parts = (address.rpartition(":") for address in layout.addresses)
    endpoints = [(host.strip("[]"), int(port)) for host, _, port in parts]
    deadline = time.monotonic() + settings.timeout()
    found = {host: _resolve(host, deadline) for host in dict(endpoints)}
    name, port = endpoints[layout.rank]
    mine = {address for _, address in _own_addresses()}

    def is_here(host: str) -> bool:
        return host == name or any(
            a.is_loopback or a.is_unspecified or a in mine for a in found[host]
        )

    peers = [address for host in found if not is_here(host) for address in found[host]]
    own = _facing(peers, [a for a in found[name] if a in mine]) if peers else _LOOPBACK
    if own.is_global and settings.network() == "private":
        raise InputError(
            f"{layout.name(layout.rank)} would listen on {own}, which is a public address, and "
            "TensorFlow's worker port has no password or encryption. Name the hosts by their "
            "addresses on a private network, or set SAMESTEP_NETWORK=public if you trust this one."
        )
    reached = tuple((str(own) if is_here(host) else host, port) for host, port in endpoints)
    return Network(own, port, frozenset(peers), reached)


def cannot_be_closed() -> InputError:
    return InputError(
        "TensorFlow's worker port runs code for whoever connects, and samestep can close it to "
        "other machines only on Linux, with TensorFlow from pip or conda. Behind a firewall, set "
        "SAMESTEP_NETWORK=open."
    )


def _resolve(host: str, deadline: float) -> list[Address]:
    """Under Kubernetes, a worker's name is not known until its pod has started."""
    while True:
        try:
            answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return [_parse(answer[4][0]) for answer in answers]
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise InputError(
                    f"The address of the host {host!r} cannot be found: {error}. Check its name."
                ) from None
            time.sleep(1)


def _facing(peers: list[Address], named: list[Address]) -> Address:
    """The address under this worker's name, or else the one from which it reaches its peers.

    Debian gives a host's own name a loopback address, and behind NAT the name is not the host's.
    """
    sources = []
    for peer in peers:
        with contextlib.suppress(OSError), socket.socket(_family(peer), socket.SOCK_DGRAM) as probe:
            probe.connect((str(peer), 1))  # It only looks up the route. Nothing is sent.
            sources.append(_parse(probe.getsockname()[0]))
    named = [address for address in named if not address.is_loopback]
    if not (choices := [a for a in named if a in sources] or named or sources):
        raise SamestepError(
            f"This host has no route to {peers[0]}. Check the names of the job's hosts."
        )
    return choices[0]


def _drop_all_but(listener: socket.socket, sources: Iterable[Address], version: int) -> None:
    """Attach a classic BPF program, which needs no privileges. Connections inherit it."""
    program = []
    for source in (source for source in sources if source.version == version):
        words = struct.unpack(f">{len(source.packed) // 4}I", source.packed)
        for i, word in enumerate(words):
            to_next_source = 2 * (len(words) - i) - 1
            program.append((_LOAD_WORD, 0, 0, _IP_HEADER + _SOURCE_OFFSET[version] + 4 * i))
            program.append((_JUMP_IF_EQUAL, 0, to_next_source, word))
        program.append((_RETURN, 0, 0, _KEEP))
    program.append((_RETURN, 0, 0, _DROP))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)


def _owner(source: Address, port: int, target_port: int) -> int | None:
    """The user whose socket on this host is connected from this address and port."""
    for table in Path("/proc/self/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            _, local, remote, state, _, _, _, user, *_ = row.split()
            if (local[-4:], remote[-4:], state) == (
                f"{port:04X}",
                f"{target_port:04X}",
                _CONNECTED,
            ):
                words = [int(word, 16) for word in textwrap.wrap(local[:-5], 8)]
                address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                if source == (getattr(address, "ipv4_mapped", None) or address):
                    return int(user)
    return None


def _own_addresses() -> list[tuple[str, Address]]:
    return [
        (interface, _parse(entry.address))
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]


def _parse(text: str | int) -> Address:
    return ipaddress.ip_address(str(text).partition("%")[0])


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6
