"""The choice of KV transports and of devices, as a user of the server sees it."""

import os
import subprocess
from datetime import timedelta
from unittest import mock

import pytest
from clusters import FLAGS, in_every_worker, oracle_load, short_cases
from servers import PATIENCE_S, SANGAM, TINY_LLADA, Server, environment

from sangam.cluster.launch import WorkerOptions, check_transport, place_ranks
from sangam.cluster.rank import Rank, RankSetup
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.engine.groups import nccl_group

# A worker's timeout sets the deadline for opening, which the transport that works must never meet.
PAIR = ("--layout", "1P1D", *FLAGS, "--worker-timeout", PATIENCE_S)
NCCL_THAT_LIES = """
from fake_gpus import FakeGPUs, ipc
FakeGPUs(nccl="lies")
ipc.machine_id = lambda: str(os.getpid())
"""
CHANGED = "the test pattern arrived changed"


def link_after_requests(server):
    for _ in range(2):
        with oracle_load(server, short_cases()[:2]):
            pass
    [link] = server.cluster()["kv_links"]
    assert (link["sender"], link["receiver"]) == (0, 1)
    assert "Traceback" not in server.log
    return link["transport"], link["failures"]


def complaints(server):
    return [line for line in server.log.splitlines() if "WARNING" in line or "ERROR" in line]


def test_a_transport_that_lies_is_passed_over_and_named_once(tmp_path):
    with Server(*PAIR, env=in_every_worker(tmp_path, NCCL_THAT_LIES)) as server:
        assert link_after_requests(server) == ("gloo", {"nccl": CHANGED})
        [line] = complaints(server)
        assert line.endswith(f"KV moves from worker 0 to worker 1 by gloo; nccl failed: {CHANGED}")


def test_a_forced_transport_that_lies_is_an_error_and_changes_no_reply(tmp_path):
    env = in_every_worker(tmp_path, "from fake_gpus import FakeGPUs; FakeGPUs(gloo='lies')")
    with Server(*PAIR, "--kv-transport", "gloo", env=env) as server:
        assert link_after_requests(server) == (None, {"gloo": CHANGED})
        [line] = complaints(server)
        assert line.endswith(f"to worker 1 with --kv-transport gloo; gloo failed: {CHANGED}")


@pytest.mark.gpu
@pytest.mark.parametrize(("choice", "transport"), [("auto", "ipc"), ("gloo", "gloo")])
def test_two_workers_on_one_gpu(choice, transport):
    with Server(*PAIR, "--device", "cuda", "--gpus", 1, "--kv-transport", choice) as server:
        assert link_after_requests(server) == (transport, {})
        assert complaints(server) == []


def test_a_transport_for_gpus_is_refused_on_the_cpu():
    command = [*SANGAM, "serve", *TINY_LLADA, "--port", "0", "--device", "cpu", "--kv-transport", "nccl"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 1
    assert done.stderr.endswith("--kv-transport nccl needs GPUs, and the workers are on the CPU\n")


def test_nccl_is_refused_where_a_sender_shares_its_gpu():
    def sharing(*roles):
        return [WorkerOptions(role=role, device="cuda:0", memory_share=0.5) for role in roles]

    check_transport(Settings(kv_transport="ipc"), sharing("prefill", "decode"))
    check_transport(Settings(kv_transport="nccl"), sharing("colocated", "colocated"))
    with pytest.raises(ConfigError, match="cannot link workers that share a GPU"):
        check_transport(Settings(kv_transport="nccl"), sharing("prefill", "decode"))


@pytest.mark.parametrize(
    ("kv_host", "interface"), [("127.0.0.1", "lo"), ("0.0.0.0", None), ("192.0.2.1", None)]
)
def test_nccl_stays_on_loopback_only_in_a_worker_that_no_other_host_reaches(kv_host, interface):
    """NCCL chooses once for a process, so a group within the host must not choose for the KV links."""
    setup = RankSetup(0, Settings(), WorkerOptions(role="decode"), mock.Mock(), 0, "", kv_host, "")
    with (
        mock.patch.dict(os.environ),
        mock.patch("sangam.engine.startup.load"),
        mock.patch("sangam.cluster.transfer.endpoint.TransferEndpoint"),
        mock.patch("torch.distributed.ProcessGroupNCCL", create=True),
    ):
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        Rank(setup, print, pytest.fail)
        nccl_group(None, 0, 2, timedelta(seconds=1), blocking_wait=False)
        assert os.environ.get("NCCL_SOCKET_IFNAME") == interface


@pytest.mark.parametrize(
    ("task", "device", "visible", "chosen", "share"),
    [
        ("3", "auto", 8, "cuda:3", 1),
        ("3", "cuda", 8, "cuda:3", 1),
        ("3", "auto", 1, "cuda:0", 1),
        ("3", "cuda:1", 8, "cuda:1", 1),
        ("", "auto", 8, "cuda:0", 1),
        ("3", "auto", 0, "auto", 1),
        ("", "cuda:9", 8, "cuda:9", 1),  # which loading then refuses
        ("3", "auto", 8, "cuda:6 cuda:7", 1),
        ("3", "auto", 2, "cuda:0 cuda:1", 1),
        ("", "cuda:1", 3, "cuda:1 cuda:2 cuda:1 cuda:2", 0.5),
        ("", "cpu", 0, "cpu cpu", 0.5),
    ],
)
def test_a_worker_started_by_hand_takes_the_gpus_of_its_flag_or_its_slurm_task(
    monkeypatch, task, device, visible, chosen, share
):
    monkeypatch.setenv("SLURM_LOCALID", task)
    settings = Settings(device=device, tensor_parallel_size=len(chosen.split()))
    options = place_ranks(WorkerOptions(role="decode"), settings, visible)
    assert (" ".join(options.rank_devices), options.memory_share) == (chosen, share)
