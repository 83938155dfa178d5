"""`--launcher ray`, on a real Ray cluster of one node.

Ray contacts cloud metadata addresses even with its usage reports off. So all of this runs on a host
that has only loopback, and with the settings that keep Ray from trying.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from clusters import (
    FLAGS,
    busy_worker,
    in_every_worker,
    oracle_load,
    short_cases,
    wait_for_replacement,
    workers,
)
from hosts import new_host
from servers import PATIENCE_S, SANGAM, Server, environment, is_running, wait_until

from sangam.cluster.ray_launcher import fit_to_nodes
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings

needs_ray = pytest.mark.skipif(find_spec("ray") is None, reason="needs Ray")
ADDRESS = "127.0.0.1:6379"
# Ray is told of two GPUs that do not exist. A worker notes the one that it was given, and uses the CPU.
GPUS_ON_THE_CPU = """
import json
options = json.loads(sys.argv[1])
with open(os.path.join(os.environ["HOME"], str(os.getpid())), "w") as note:
    note.write(f"{' '.join(options['rank_devices'])} of {os.environ['CUDA_VISIBLE_DEVICES']}")
sys.argv[1] = json.dumps(options | {"device": "cpu", "rank_devices": ["cpu"] * len(options["rank_devices"])})
"""


@contextlib.contextmanager
def sealed_host():
    """Gives the host, and the variables for every process that touches Ray there."""
    # Ray's socket paths must be short, and pytest's folders are not.
    with new_host() as host, tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield (
            host,
            {
                "HOME": home,
                "RAY_TMPDIR": home,
                "RAY_ADDRESS": "",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(16),
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            },
        )


def complaint(*flags, **variables):
    with sealed_host() as (host, env), host.entered():
        done = subprocess.run(
            [*SANGAM, "serve", "--launcher", "ray", *flags],
            env=environment(env | variables),
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
    assert done.returncode == 1
    [line] = [line for line in (done.stdout + done.stderr).splitlines() if "toy model" not in line]
    return line


@needs_ray
@pytest.mark.parametrize("address", ["", ADDRESS])
def test_a_missing_cluster_is_one_line(address):
    assert "cannot attach to a Ray cluster" in complaint(RAY_ADDRESS=address)


@needs_ray
def test_no_cluster_is_ever_started():
    assert "needs a running Ray cluster" in complaint(RAY_ADDRESS="local")


def test_a_missing_ray_is_one_line(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ray'] = None\n")
    assert "needs Ray: install" in complaint(PYTHONPATH=str(tmp_path))


@pytest.mark.parametrize(
    ("layout", "size", "nodes", "count", "whole"),
    [
        (None, 1, [0, 3, 2], 5, 1),
        (None, 4, [6, 6], 2, 4),
        ("1P1D", 2, [2, 3], 2, 2),
        ("4C", 1, [2], 4, 0),
        (None, 2, [1], 1, 1),
        (None, 2, [0], 1, 0),
    ],
)
def test_a_workers_gpus_are_on_one_node(layout, size, nodes, count, whole):
    roles, each = fit_to_nodes(Settings(layout=layout, tensor_parallel_size=size), sum(nodes), nodes)
    assert (len(roles), each) == (count, whole)


@pytest.mark.parametrize(
    ("layout", "nodes", "room"), [(None, [2, 2], "0 of the 1"), ("3C", [6, 6], "2 of the 3")]
)
def test_a_worker_that_fits_no_node_is_refused(layout, nodes, room):
    with pytest.raises(ConfigError, match=f"must be on one node.* room for {room} workers"):
        fit_to_nodes(Settings(layout=layout, tensor_parallel_size=4), sum(nodes), nodes)


@pytest.fixture(scope="module")
def head():
    flags = [
        "--head",
        "--block",
        "--node-ip-address=127.0.0.1",
        "--port=6379",
        "--num-cpus=1",
        "--num-gpus=2",
    ]
    flags += ["--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=100000000"]
    with sealed_host() as (host, env):
        log = Path(env["HOME"], "log")
        node = in_every_worker(Path(env["HOME"]), GPUS_ON_THE_CPU) | {"CUDA_VISIBLE_DEVICES": "5,3"}
        with host.entered(), log.open("wb") as output:
            process = psutil.Popen(
                [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *flags],
                env=environment(env | node),
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            wait_until(lambda: "--block" in log.read_text() or process.poll() is not None, "Ray to start")
            assert process.poll() is None, log.read_text()
            process.host, process.env = host, env
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


@contextlib.contextmanager
def server_on(head, layout, address, *flags):
    env = head.env | {"RAY_ADDRESS": address}
    with (
        head.host.entered(),
        Server("--launcher", "ray", "--layout", layout, *FLAGS, *flags, env=env) as server,
    ):
        yield server


def signal_worker(head, worker, number):
    """Only ever a process that this test's Ray started, which also shows that Ray placed it."""
    assert worker["pid"] in [child.pid for child in head.children(recursive=True)]
    os.kill(worker["pid"], number)


def wait_for_exit(running):
    wait_until(lambda: not any(is_running(worker["pid"]) for worker in running), "the workers to exit")


@needs_ray
def test_workers_are_placed_give_the_oracle_and_are_replaced(head):
    with server_on(head, "1P1D", ADDRESS) as server:
        assert [worker["role"] for worker in workers(server)] == ["prefill", "decode"]
        for role, number in (("decode", signal.SIGKILL), ("prefill", signal.SIGSTOP)):
            with oracle_load(server, short_cases()[::4]):
                worker = busy_worker(server, role)
                signal_worker(head, worker, number)
            wait_for_replacement(server, worker, 2)
        running = workers(server)
        assert server.stop() == 0
        assert "Traceback" not in server.log
        wait_for_exit(running)


@needs_ray
def test_workers_see_every_gpu_take_their_own_and_do_not_outlive_a_killed_server(head):
    with server_on(head, "2C", "", "--device", "cuda") as server:
        running = workers(server)
        notes = {Path(head.env["HOME"], str(worker["pid"])).read_text() for worker in running}
        assert notes == {"cuda:0 of 5,3", "cuda:1 of 5,3"}
        signal_worker(head, running[0], signal.SIGSTOP)
        server.process.kill()
        wait_for_exit(running)


@needs_ray
def test_a_worker_of_two_ranks_gets_two_gpus(head):
    with server_on(head, "1C", "", "--device", "cuda", "--tensor-parallel-size", 2) as server:
        [worker] = workers(server)
        assert Path(head.env["HOME"], str(worker["pid"])).read_text() == "cuda:0 cuda:1 of 5,3"
        with oracle_load(server, short_cases()[:4]):
            pass
    wait_for_exit([{"pid": pid} for pid in worker["pids"]])
