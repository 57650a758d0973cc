"""Who can reach a worker. All traffic stays within network namespaces that the tests make."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jobs
import numpy as np
import pytest
import worker_scripts
from worker_scripts import DATA, JOB

from samestep import InputError, SamestepError
from samestep.cluster import handshake, network
from samestep.cluster.topology import Topology
from samestep.launch.roster import Roster

NOBODY = 65534
# Until its stdin closes, it connects again and again. A gRPC server that lets it in greets it back.
VISITOR = """
import json, os, select, socket, sys, time
os.setuid(int(sys.argv[1]))
hello = b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n" + bytes([0, 0, 0, 4]) + bytes(5)
counts, end = {"tries": 0, "connected": 0, "answered": 0}, time.monotonic() + 500
while not select.select([0], [], [], 0.02)[0] and time.monotonic() < end:
    for host, _, port in (target.rpartition(":") for target in sys.argv[2:]):
        counts["tries"] += 1
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as visit:
            visit.settimeout(0.05)
            try:
                visit.connect((host.strip("[]"), int(port)))
                counts["connected"] += 1
                visit.settimeout(1)
                visit.sendall(hello)
                counts["answered"] += bool(visit.recv(1))
            except OSError:
                pass
print(json.dumps(counts))
"""
DESCRIBE = """
import os
from samestep.cluster import nccl, network, topology
nccl.keep_sockets_on(found := network.of(topology.from_environment()))
print(found.own, os.environ.get("NCCL_SOCKET_IFNAME"))
"""
LISTEN = """
import sys
from samestep.cluster import network, topology
listener = network.of(topology.from_environment()).bind()
listener.listen()
print(flush=True)
sys.stdin.read()
"""


def tf_config(addresses, rank, **more):
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
    return os.environ | {"TF_CONFIG": json.dumps(config)} | more


@contextlib.contextmanager
def visiting(before, targets, user=0):
    """Gives a dict, which afterwards holds the visitor's counts."""
    command, counts = [*before, sys.executable, "-S", "-c", VISITOR, str(user), *targets], {}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as visitor:
        try:
            yield counts
        finally:
            counts.update(json.loads(visitor.communicate()[0]))
    assert counts["tries"] > 10


def train(hosts, places, addresses, folder):
    """The weights of each worker."""
    workers = [
        subprocess.Popen(
            [*hosts.on(n), sys.executable, worker_scripts.__file__, folder / str(rank)],
            env=tf_config(addresses, rank, http_proxy="http://127.0.0.1:9"),
        )
        for rank, n in enumerate(places)
    ]
    try:
        assert [worker.wait(400) for worker in workers] == [0] * len(places)
    finally:
        for worker in workers:
            worker.kill()
    return [np.load(folder / f"{rank}.npy") for rank in range(len(places))]


@pytest.mark.slow
@pytest.mark.parametrize("places", [(1, 1), (1, 2)], ids=["one host", "two hosts"])
def test_from_start_to_end_no_other_host_or_user_reaches_a_worker(hosts, tmp_path, places):
    addresses = [f"10.77.0.{n}:{2222 + rank}" for rank, n in enumerate(places)]
    local = [addresses[0], "127.0.0.1:2222"]
    with (
        visiting(hosts.on(3), [*addresses, "[fd77::1]:2222"]) as other_host,
        visiting(hosts.on(1), local, NOBODY) as other_user,
        visiting(hosts.on(1), local) as own_user,
    ):
        weights = train(hosts, places, addresses, tmp_path)
    assert other_host["connected"] == 0
    assert other_user["answered"] == 0 < other_user["connected"]
    assert own_user["answered"] > 0  # So a visitor that got in would have been noticed.
    start, expected, _ = jobs.trained(DATA, {"epochs": 2}, **JOB)
    assert all(jobs.drift(start, expected, own) <= 1e-9 for own in weights)


@pytest.mark.parametrize(
    ("form", "setting", "stranger_connects"),
    [("10.77.0.{}", "", False), ("[fd77::{}]", "", False), ("10.77.0.{}", "open", True)],
)
def test_only_the_jobs_hosts_connect(hosts, form, setting, stranger_connects):
    addresses = [f"{form.format(n)}:2222" for n in (1, 2)]
    connect = f"import socket; socket.create_connection(({form.format(1).strip('[]')!r}, 2222), 2)"
    with subprocess.Popen(
        [*hosts.on(1), sys.executable, "-c", LISTEN],
        env=tf_config(addresses, 0, SAMESTEP_NETWORK=setting),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as listener:
        assert listener.stdout.readline()
        visits = ([*hosts.on(n), sys.executable, "-S", "-c", connect] for n in (2, 3))
        connected = [subprocess.run(one, capture_output=True).returncode == 0 for one in visits]
    assert connected == [True, stranger_connects]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("addresses", "variables", "said"),
    [
        (["10.77.0.1:1", "10.77.0.1:2"], {"NCCL_SOCKET_IFNAME": "wire"}, "127.0.0.1 =lo"),
        (["10.77.0.1:1", "10.77.0.2:1"], {}, "10.77.0.1 =wire"),
        (["10.77.0.1:1", "10.77.0.2:1"], {"NCCL_SOCKET_IFNAME": "ib"}, "10.77.0.1 ib"),
        (["127.0.1.1:1", "10.77.0.2:1"], {}, "10.77.0.1 =wire"),  # As Debian names a host.
        (["11.0.0.1:1", "11.0.0.2:1"], {}, "which is a public address"),
        (["11.0.0.1:1", "11.0.0.2:1"], {"SAMESTEP_NETWORK": "public"}, "11.0.0.1 =wire"),
    ],
)
def test_where_tensorflow_and_nccl_listen(hosts, addresses, variables, said):
    hosts.ip(1, "address add 11.0.0.1/24 dev wire")  # Only its route is looked up.
    done = subprocess.run(
        [*hosts.on(1), sys.executable, "-c", DESCRIBE],
        env=tf_config(addresses, 0, **variables),
        capture_output=True,
        text=True,
    )
    assert said in done.stdout + done.stderr


def layouts(count):
    addresses = tuple(Roster(count).addresses())
    return [Topology(addresses, rank) for rank in range(count)]


def test_workers_exchange_values_round_after_round():
    def rounds(layout):
        return [handshake.gather([layout.rank, n], layout) for n in range(5)]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(rounds, layouts(3)))
    assert results == [[[[rank, n] for rank in range(3)] for n in range(5)]] * 3


def test_a_restarted_worker_outwaits_the_old_chief():
    chief, worker = layouts(2)
    with ThreadPoolExecutor(1) as pool:
        with socket.create_server(network.of(chief).endpoints[0]) as old:
            answer = pool.submit(handshake.gather, "b", worker)
            with old.accept()[0] as connection:
                connection.sendall(b"\0\0\x18\x04")  # How gRPC begins.
        assert handshake.gather("a", chief) == answer.result() == ["a", "b"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_worker_that_never_comes_is_named(rank, monkeypatch):
    monkeypatch.setenv("SAMESTEP_TIMEOUT", "0.2")
    with pytest.raises(SamestepError, match=rf"worker {1 - rank} \(127.0.0.1:\d+\) did not answer"):
        handshake.gather(None, layouts(2)[rank])


def test_a_port_that_is_taken_is_named():
    chief, _ = layouts(2)
    with (
        socket.create_server(network.of(chief).endpoints[0]),
        pytest.raises(SamestepError, match=r"cannot listen on port \d+ of 127.0.0.1"),
    ):
        handshake.gather(None, chief)


def test_a_misspelled_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SAMESTEP_NETWORK", "yes")
    with pytest.raises(InputError, match="set it to public, open or private"):
        network.settings.network()
