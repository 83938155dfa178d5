"""A server on one host and a worker on another, with cables that can be cut."""

from contextlib import ExitStack, contextmanager

import pytest
from clusters import FLAGS, TOKEN, busy_worker, joined_worker, oracle_load, short_cases, workers
from hosts import Cable, new_host
from servers import PATIENCE_S, Server, wait_until

CASES = short_cases()
PORT = 7000
SOME_KV = 100_000  # bytes: less than one request's KV, and far more than a link's own messages


@pytest.fixture
def hosts():
    with new_host() as near, new_host() as far, near.entered():
        yield near, far


@contextmanager
def cluster(far, cable, layout, cluster_host, *worker_flags):
    flags = ("--layout", layout, "--cluster-host", cluster_host, "--cluster-port", PORT, *FLAGS)
    with ExitStack() as stack:
        env = {"SANGAM_CLUSTER_TOKEN": TOKEN, "OMP_NUM_THREADS": "1"}
        server = stack.enter_context(Server(*flags, env=env))
        with far.entered():
            process = stack.enter_context(joined_worker(f"{cable.near_address}:{PORT}", *worker_flags))
        wait_until(lambda: len(workers(server)) == 2, "the far worker to join")
        yield server, process
        assert "Traceback" not in server.log + process.log()


def test_a_host_is_cut_off(hosts):
    near, far = hosts
    cable = Cable("only", "192.0.2", near, far)
    with cluster(far, cable, "1P", "0.0.0.0", "--role", "decode") as (server, process):
        with oracle_load(server, CASES[:3]):
            pass
        assert cable.bytes_carried() > SOME_KV
        assert "The KV link" not in process.log()

        with oracle_load(server, CASES[::2]):
            busy_worker(server, "decode")
            cable.cut()
        assert process.wait(PATIENCE_S) == 1
        assert "lost the server" in process.log()
        wait_until(lambda: workers(server, "dead", "decode"), "the server to give the worker up")


def test_only_the_kv_link_is_cut_and_later_mended(hosts):
    near, far = hosts
    control, kv = Cable("control", "192.0.2", near, far), Cable("kv", "198.51.100", near, far)
    flags = ("--role", "prefill", "--kv-host", kv.far_address)
    with cluster(far, control, "1D", control.near_address, *flags) as (server, process):
        with oracle_load(server, CASES[::2]):
            wait_until(lambda: kv.bytes_carried() > SOME_KV, "KV to flow")
            kv.cut()
        with oracle_load(server, CASES[:2]):
            pass
        assert f"The KV link to {kv.far_address}" in server.log

        def kv_flows():
            before = kv.bytes_carried()
            with oracle_load(server, CASES[:1]):
                pass
            return kv.bytes_carried() - before > SOME_KV

        kv.mend()
        wait_until(kv_flows, "the link to be used again")
        assert process.poll() is None
        assert len(workers(server)) == 2
