"""Small messages between workers before TensorFlow's runtime starts, over the chief's port.

No TensorFlow is imported, so a script can still choose its GPUs afterwards.
"""

import contextlib
import json
import select
import socket
import time
from typing import Any

from samestep.cluster import meetings, network, settings, topology
from samestep.cluster.topology import Topology
from samestep.errors import InputError, SamestepError

_RETRY_SECONDS = 0.05
_LINE_SECONDS = 5  # For a message that has begun to arrive.
_LONGEST_LINE = 1 << 24
_WAY_OUT = (
    "Check that every worker was started, and that its port is reachable. If the hosts see each "
    "other through NAT or a proxy, set SAMESTEP_NETWORK=open."
)
is_over = False  # Once TensorFlow's server has the port.
Lines = dict[int, socket.socket]  # By the rank at the other end.


def connect(layout: Topology) -> Lines:
    """Connections that stay open: the chief's to every other worker, or a worker's to the chief."""
    lines: Lines = {}
    gather(None, layout, lines)
    for rank, line in lines.items():
        line.settimeout(settings.timeout())
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # What the chief sent sooner could be read as a part of its answer.
        line.recv(1) if rank else line.sendall(b".")
    return lines


def gather(value: Any, layout: Topology | None = None, kept: Lines | None = None) -> list[Any]:
    """Wait for all the workers, and give each the JSON values of all."""
    layout = layout or topology.from_environment()
    if len(layout.addresses) == 1:
        return [value]
    if is_over:
        raise InputError(
            "With several workers, samestep must be enabled before TensorFlow's runtime starts: "
            "before any tensor, Dataset, model or Trainer."
        )
    where = network.of(layout)
    deadline = time.monotonic() + settings.timeout()
    meetings.begun += 1
    values = (_ask if layout.rank else _collect)(value, layout, where, deadline, kept)
    meetings.ended += 1
    if missing := [rank for rank in range(len(layout.addresses)) if rank not in values]:
        absent = ", ".join(map(layout.name, missing[:5])) if values else layout.name(0)
        raise SamestepError(
            f"{layout.name(layout.rank)} could not join the others: {absent} did not answer within "
            f"{settings.timeout():g} s (SAMESTEP_TIMEOUT). {_WAY_OUT}"
        )
    return [values[rank] for rank in sorted(values)]


def _collect(
    value: Any, layout: Topology, where: network.Network, deadline: float, kept: Lines | None
) -> dict[int, Any]:
    """As the chief. Strays are hung up on, and a worker that leaves may come again."""
    count, values = len(layout.addresses), {0: value}
    connections: dict[int, socket.socket] = {}
    ranks: dict[int, int] = {}
    poll = select.poll()
    with contextlib.ExitStack() as stack:
        # The port closes before the answers go out, so that no worker's next call can meet it.
        with where.bind() as listener:
            listener.listen(count)
            poll.register(listener, select.POLLIN)
            while len(values) < count and (left := deadline - time.monotonic()) > 0:
                for descriptor, _ in poll.poll(left * 1000):
                    if descriptor == listener.fileno():
                        new = stack.enter_context(listener.accept()[0])
                        if not where.admits(new):
                            new.close()
                            continue
                        connections[new.fileno()] = new
                        poll.register(new, select.POLLIN)
                        continue
                    match _read(connections[descriptor], _LINE_SECONDS):
                        case {"rank": int(rank), "of": int(size), "value": given} if (
                            0 < rank < size == count and rank not in values
                        ):
                            values[rank], ranks[descriptor] = given, rank
                        case _:
                            poll.unregister(descriptor)
                            connections.pop(descriptor).close()
                            values.pop(ranks.pop(descriptor, -1), None)
        for descriptor, rank in ranks.items():
            if kept is not None:
                kept[rank] = connections[descriptor].dup()
            with contextlib.suppress(OSError):
                _write(connections[descriptor], list(values.items()))
    return values


def _ask(
    value: Any, layout: Topology, where: network.Network, deadline: float, kept: Lines | None
) -> dict[int, Any]:
    """After a failure, the port may still be the old chief's. That one gives no such answer."""
    message = {"rank": layout.rank, "of": len(layout.addresses), "value": value}
    while (left := deadline - time.monotonic()) > 0:
        with (
            contextlib.suppress(OSError),
            socket.create_connection(where.endpoints[0], min(left, _LINE_SECONDS)) as chief,
        ):
            _write(chief, message)
            if isinstance(answer := _read(chief, left + _LINE_SECONDS), list):
                if kept is not None:
                    kept[0] = chief.dup()
                return dict(answer)
        time.sleep(_RETRY_SECONDS)
    return {}


def _write(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _read(connection: socket.socket, seconds: float) -> Any:
    """None, unless a line of JSON arrives."""
    connection.settimeout(seconds)
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if connection.recv(1, socket.MSG_PEEK) in (b"{", b"["):
            with connection.makefile("rb") as stream:
                return json.loads(stream.readline(_LONGEST_LINE))
    return None
