"""`sangam worker --join`."""

import contextlib
import json
import pickle
import shutil
import socket
import struct

import psutil
import pytest
from clusters import TOKEN, joined_worker, oracle_load, short_cases, workers
from oracle_requests import FOLDERS
from safetensors.torch import load_file, save_file
from servers import Server, free_port, wait_until

from sangam.cluster.members import CODEC
from sangam.cluster.messages import PROTOCOL, Hello, Refused
from sangam.cluster.wire import Channel


@pytest.fixture(scope="module")
def server():
    port = free_port()
    flags = ("--layout", "1P", "--cluster-port", port, "--kv-cache-tokens", 2048)
    with Server(*flags, env={"SANGAM_CLUSTER_TOKEN": TOKEN}) as server:
        server.cluster_port, server.address = port, f"127.0.0.1:{port}"
        yield server


def test_a_worker_joins_works_and_drains(server):
    with joined_worker(server.address, "--role", "decode") as process:
        [worker] = wait_until(lambda: workers(server, role="decode"), "the worker to join")
        assert worker["pid"] == process.pid
        with oracle_load(server, short_cases()):
            wait_until(lambda: workers(server, role="decode")[0]["steps"] > 3, "the worker to decode")
            process.terminate()
            assert process.wait() == 0
    assert f"Worker {worker['id']} has left" in server.log
    assert "Traceback" not in server.log


def refusal(server, *arguments, **options):
    with joined_worker(server.address, *arguments, **options) as process:
        assert process.wait() != 0
        assert "Traceback" not in process.log()
        assert len(workers(server)) == 1
        return process.log().splitlines()[-1]


def test_a_wrong_token_is_refused(server):
    assert "cluster token is wrong" in refusal(server, token="another")


def test_another_dtype_is_refused(server):
    assert "its dtype is bfloat16, and the server's is float32" in refusal(server, "--dtype", "bfloat16")


def test_deterministic_on_the_worker_alone_is_refused(server):
    assert "--deterministic must be given to the server too" in refusal(server, "--deterministic")


def test_other_weights_of_the_same_shape_are_refused(server, tmp_path):
    folder = shutil.copytree(FOLDERS["tiny-llada"], tmp_path / "model")
    shard = folder / "model-00002-of-00002.safetensors"
    save_file({name: tensor * 1.5 for name, tensor in load_file(shard).items()}, shard)
    assert "weights or config differ" in refusal(server, "--model", folder)


def test_another_config_is_refused(server, tmp_path):
    config = json.loads((FOLDERS["tiny-llada"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 123.0}))
    assert "its config gives rope_theta as 123.0, not" in refusal(server, "--model", tmp_path)


def test_a_pool_too_small_for_a_request_is_refused(server):
    assert "KV pool holds 128 tokens" in refusal(server, "--kv-cache-tokens", 128)


def test_a_missing_model_is_named(server, tmp_path):
    assert "has no config.json" in refusal(server, "--model", tmp_path)


def test_another_protocol_version_is_refused(server):
    with socket.create_connection(("127.0.0.1", server.cluster_port)) as connection:
        channel = Channel(connection, CODEC)
        channel.send([Hello(PROTOCOL + 1, TOKEN)])
        assert channel.receive() == Refused(
            f"it speaks protocol version {PROTOCOL + 1}, and the server {PROTOCOL}"
        )


@pytest.mark.parametrize("address", ["no-port", "127.0.0.1:0", "127.0.0.1:x"])
def test_a_bad_address_is_named(address):
    with joined_worker(address) as process:
        assert process.wait() == 1
        assert process.log() == f"sangam: error: --join must be HOST:PORT, not {address!r}\n"


def test_the_http_port_is_not_the_cluster_port(server):
    with joined_worker(f"127.0.0.1:{server.port}") as process:
        assert process.wait() == 1
        assert "must be a --cluster-port" in process.log()


def listeners(server):
    family = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children()]
    return [
        c.laddr for process in family for c in process.net_connections() if c.status == psutil.CONN_LISTEN
    ]


def test_everything_listens_on_loopback(server):
    assert len(listeners(server)) >= 3
    assert {address.ip for address in listeners(server)} == {"127.0.0.1"}


def test_stray_bytes_on_a_cluster_port_harm_nothing(server):
    pickled = pickle.dumps(Hello(PROTOCOL, TOKEN))
    for address in listeners(server):
        for stray in (b"GET / HTTP/1.1\r\n\r\n", struct.pack("!I", len(pickled)) + pickled, bytes(4)):
            if address.port != server.port:
                with socket.create_connection(tuple(address)) as connection:
                    connection.sendall(stray)
                    with contextlib.suppress(ConnectionResetError):
                        assert connection.recv(100) == b""
    with oracle_load(server, short_cases()[:2]):
        pass
    assert "Traceback" not in server.log
