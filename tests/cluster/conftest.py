import os
import shutil
import subprocess

import pytest


class Hosts:
    """Three network namespaces on a bridge, with no way out. Host n is 10.77.0.n and fd77::n."""

    def __init__(self):
        self._names = [f"samestep-{os.getpid()}-{n}" for n in range(4)]  # The bridge is in 0.

    def create(self):
        for name in self._names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        self.ip(0, "link add hub type bridge", "link set hub up")
        for n in (1, 2, 3):
            self.ip(0, f"link add port{n} type veth peer wire netns {self._names[n]}")
            self.ip(0, f"link set port{n} master hub up")
            self.ip(n, f"address add 10.77.0.{n}/24 dev wire", "link set wire up", "link set lo up")
            self.ip(n, f"address add fd77::{n}/64 dev wire nodad")

    def delete(self):
        for name in self._names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def ip(self, n, *commands):
        for command in commands:
            subprocess.run(["ip", "-n", self._names[n], *command.split()], check=True)

    def on(self, n):
        """What goes before a command that is to run on this host."""
        return ["ip", "netns", "exec", self._names[n]]


@pytest.fixture
def hosts():
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("network namespaces need iproute2 and root")
    made = Hosts()
    try:
        try:
            made.create()
        except subprocess.CalledProcessError:
            pytest.skip("network namespaces cannot be made here")
        yield made
    finally:
        made.delete()
