"""Test hosts: network namespaces that reach nothing but each other."""

import ctypes
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

_CLONE_NEWNET = 0x40000000
_NOBODY = "02:00:00:00:00:01"


def _set_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Host:
    def __init__(self, pid):
        self.pid = pid

    @contextmanager
    def entered(self):
        """Move this thread there, and with it the threads, sockets and processes that it then makes."""
        with open("/proc/thread-self/ns/net") as here, open(f"/proc/{self.pid}/ns/net") as there:
            _set_namespace(there)
            try:
                yield self
            finally:
                _set_namespace(here)

    def ip(self, command):
        with self.entered():
            return subprocess.run(["ip", *command.split()], check=True, stdout=subprocess.PIPE).stdout


@contextmanager
def new_host():
    """A host with only loopback. Skips the test where one cannot be made."""
    if missing := [tool for tool in ("ip", "unshare") if not shutil.which(tool)]:
        pytest.skip(f"needs the command `{missing[0]}`")
    # The namespace lasts until its holder's input closes, so not beyond this process.
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], text=True, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"cannot make a network namespace: {holder.stderr.read().strip()}")
        host = Host(holder.pid)
        host.ip("link set lo up")
        yield host


class Cable:
    """A veth pair between two hosts, whose addresses are `subnet`.1 and `subnet`.2."""

    def __init__(self, name, subnet, near, far):
        self.near_address, self.far_address = f"{subnet}.1", f"{subnet}.2"
        self._name, self._near = name, near
        self._peers = {near: self.far_address, far: self.near_address}
        near.ip(f"link add {name} type veth peer name {name} netns {far.pid}")
        for host, address in ((near, self.near_address), (far, self.far_address)):
            host.ip(f"address add {address}/24 dev {name}")
            host.ip(f"link set {name} up")

    def cut(self):
        """Packets vanish in both directions. Taking the link down would tell the hosts."""
        for host, peer in self._peers.items():
            host.ip(f"neighbour replace {peer} lladdr {_NOBODY} nud permanent dev {self._name}")

    def mend(self):
        for host, peer in self._peers.items():
            host.ip(f"neighbour delete {peer} dev {self._name}")

    def bytes_carried(self):
        [link] = json.loads(self._near.ip(f"-json -statistics link show {self._name}"))
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]
