"""Two endpoints over real sockets and a real Gloo group, a layer at a time."""

import queue
import socket
import threading
from importlib.util import find_spec

import pytest
import torch
from fake_gpus import FakeGPUs
from servers import PATIENCE_S, wait_until

from sangam.cluster.messages import Linked
from sangam.cluster.transfer import buffers, ipc
from sangam.cluster.transfer.endpoint import TransferEndpoint
from sangam.cluster.transfer.link import Link
from sangam.core.errors import ConfigError
from sangam.core.messages import Fetched
from sangam.core.step import NO_PAGE, KVTransfer
from sangam.kernels.backend import Kernels

LAYERS = 4
PAGE_BYTES = 2 * 2 * 16 * 8 * 4  # of one layer
CHANGED = "the test pattern arrived changed"
interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or not find_spec("triton"), reason="needs Triton's interpreter"
)


def kv(request, pages):
    return KVTransfer(request, 0, pages, sender=7)


class Pair:
    def __init__(self, receiver_token="token", transport="auto", sliding=(None, None)):
        self.source, self.target = torch.randn(LAYERS, 2, 6, 2, 16, 8), torch.zeros(LAYERS, 2, 9, 2, 16, 8)
        self.reports, self.links = queue.SimpleQueue(), []
        kernels = Kernels()
        kernels.capturable = True
        self.sender, self.receiver = (
            TransferEndpoint(
                pool, kernels, ("127.0.0.1", 0), token, PATIENCE_S, self._sort, transport, second
            )
            for pool, token, second in zip(
                (self.source, self.target), ("token", receiver_token), sliding, strict=True
            )
        )
        self.receiver.add_peer(7, self.sender.address)

    def has(self, layers, source_pages, target_pages):
        return torch.equal(self.target[:layers, :, target_pages], self.source[:layers, :, source_pages])

    def report(self):
        return self.reports.get(timeout=PATIENCE_S)

    def move(self, request, source_pages, target_pages):
        """Whether a finished prefill's KV arrives. Nothing else in the pool may change."""
        expected = self.target.clone()
        self.sender.offer([kv(request, source_pages)])(LAYERS - 1)
        self.receiver.fetch(kv(request, target_pages))
        if succeeded := self.report().succeeded:
            expected[:, :, target_pages[: len(source_pages)]] = self.source[:, :, source_pages]
        assert torch.equal(self.target, expected)
        return succeeded

    def _sort(self, report):
        (self.links.append if isinstance(report, Linked) else self.reports.put)(report)


@pytest.fixture
def new_pair():
    pairs, before = [], set(threading.enumerate())
    yield lambda **options: pairs.append(Pair(**options)) or pairs[-1]
    for pair in pairs:
        pair.receiver.remove_peer(7)
    # Each endpoint's listening thread stays.
    wait_until(lambda: len(set(threading.enumerate()) - before) == 2 * len(pairs), "the links to end")


@pytest.fixture
def pair(new_pair):
    return new_pair()


@pytest.fixture
def fake_gpus(monkeypatch, new_pair):
    """Only a transport that hangs gets a short deadline, so that the others may take their time."""
    gpus, open_link = FakeGPUs(monkeypatch.setattr), Link.open

    def open_impatiently(link, transport, deadline):
        hangs = "hangs" in gpus.faults.get(transport, "")
        return open_link(link, transport, deadline / 1000 if hangs else deadline)

    monkeypatch.setattr(Link, "open", open_impatiently)
    yield gpus
    gpus.unstuck.set()


@pytest.fixture
def two_hosts(monkeypatch):
    monkeypatch.setattr(ipc, "machine_id", lambda: str(threading.get_ident()))


def test_each_layer_moves_as_soon_as_it_is_written(pair):
    after_kv = pair.sender.offer([kv(1, [5, 0]), kv(2, [3])])
    pair.receiver.fetch(kv(1, [2, 8]))
    pair.receiver.fetch(kv(2, [0]))
    for layer in range(LAYERS):
        assert pair.reports.empty()
        assert not pair.target[layer:].any()
        after_kv(layer)
        wait_until(lambda: pair.has(layer + 1, [5, 0, 3], [2, 8, 0]), "the layer")  # noqa: B023
    assert sorted((pair.report() for _ in range(2)), key=repr) == [Fetched(1, 0, True), Fetched(2, 0, True)]
    assert not pair.target[:, :, [1, 3, 4, 5, 6, 7]].any()


def test_a_finished_prefill_passes_one_that_is_not(pair):
    pair.sender.offer([kv(1, [0])])
    pair.sender.offer([kv(2, [1])])(LAYERS - 1)
    pair.receiver.fetch(kv(1, [0]))
    pair.receiver.fetch(kv(2, [1]))
    assert pair.report() == Fetched(2, 0, True)
    assert pair.has(LAYERS, [1], [1])


def test_released_pages_are_never_written_again(pair):
    after_kv = pair.sender.offer([kv(1, [0]), kv(2, [1])])
    pair.receiver.fetch(kv(1, [4]))
    after_kv(0)
    wait_until(lambda: pair.has(1, [0], [4]), "the first layer")
    pair.receiver.release(1, 0)
    after_kv(LAYERS - 1)
    pair.receiver.fetch(kv(2, [5]))
    assert pair.report() == Fetched(2, 0, True)
    assert pair.has(LAYERS, [1], [5])
    assert not pair.target[1:, :, 4].any()


def test_losing_the_sender_in_mid_transfer_is_reported_and_a_new_link_works(pair):
    after_kv = pair.sender.offer([kv(1, [0]), kv(2, [1])])
    pair.receiver.fetch(kv(1, [0]))
    after_kv(1)
    wait_until(lambda: pair.has(2, [0], [0]), "two layers")
    pair.receiver.remove_peer(7)
    assert pair.report() == Fetched(1, 0, False)

    pair.receiver.add_peer(7, pair.sender.address)
    after_kv(LAYERS - 1)
    pair.receiver.fetch(kv(2, [3]))
    assert pair.report() == Fetched(2, 0, True)


def test_kv_is_not_given_for_a_wrong_token(new_pair):
    pair = new_pair(receiver_token="another")
    pair.sender.offer([kv(1, [0])])(LAYERS - 1)
    pair.receiver.fetch(kv(1, [0]))
    assert pair.report() == Fetched(1, 0, False)
    assert not pair.target.any()


def test_after_a_failure_no_request_waits_for_the_link_to_reopen(pair):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        pair.receiver.add_peer(7, silent.getsockname())
        pair.receiver.fetch(kv(1, [0]))
        silent.accept()[0].close()
        assert pair.report() == Fetched(1, 0, False)
        pair.receiver.fetch(kv(2, [0]))
        assert pair.reports.get_nowait() == Fetched(2, 0, False)


@pytest.mark.parametrize(
    ("faults", "transport", "causes"),
    [
        pytest.param({}, "ipc", [], marks=interpreted),
        pytest.param({"ipc": "lies"}, "nccl", [CHANGED], marks=interpreted),
        ({"ipc": "fails"}, "nccl", ["no ipc here"]),
        ({"ipc": "hangs", "nccl": "lies"}, "gloo", ["did not open within", CHANGED]),
        ({"ipc": "fails", "nccl": "fails"}, "gloo", ["no ipc here", "no nccl here"]),
        ({"ipc": "fails", "nccl": "fails at the sender"}, "gloo", ["no ipc here", "onnection"]),
        ({"ipc": "fails", "nccl": "hangs"}, "gloo", ["no ipc here", "did not open within"]),
        ({"ipc": "fails", "nccl": "hangs at the sender"}, "gloo", ["no ipc here", "did not open within"]),
    ],
)
def test_the_first_transport_that_carries_the_pattern_is_used(fake_gpus, new_pair, faults, transport, causes):
    fake_gpus.faults = faults
    pair = new_pair()
    assert pair.move(1, [5, 0], [2, 8, 3])
    [link] = pair.links
    assert (link.sender, link.transport, list(link.failures)) == (7, transport, list(faults))
    assert all(part in cause for part, cause in zip(causes, link.failures.values(), strict=True))

    fake_gpus.unstuck.set()  # a set-up that ends after its deadline disturbs nothing
    assert pair.move(2, [1], [0])
    pair.receiver.remove_peer(7)
    wait_until(lambda: fake_gpus.mappings == 0, "the sender's memory to be unmapped")


def test_a_transport_that_failed_is_not_tried_again(fake_gpus, new_pair):
    fake_gpus.faults = {"ipc": "fails", "nccl": "lies"}
    pair = new_pair()
    assert pair.move(1, [0], [0])
    pair.receiver.receivers[7].close()
    wait_until(lambda: pair.move(2, [1], [1]), "the link to reopen")
    assert fake_gpus.set_ups == ["ipc", "nccl", "gloo", "gloo"]
    assert pair.links[0] == pair.links[1]


@pytest.mark.parametrize("transport", ["gloo", pytest.param("ipc", marks=interpreted)])
def test_both_pools_move_without_the_pages_that_the_receiver_does_not_need(fake_gpus, new_pair, transport):
    source, target = torch.randn(2, 2, 4, 1, 16, 16), torch.zeros(2, 2, 5, 1, 16, 16)
    pair = new_pair(transport=transport, sliding=[(source, (0, 3)), (target, (0, 3))])
    after_kv = pair.sender.offer([KVTransfer(one, 0, [5, 0, 3], None, [NO_PAGE, 2, 1]) for one in (1, 2)])
    pair.receiver.fetch(KVTransfer(1, 0, [NO_PAGE, 8, 1], 7, [NO_PAGE, NO_PAGE, 3]))
    after_kv(2)
    wait_until(lambda: pair.has(2, [0, 3], [8, 1]), "three of the six layers")
    assert pair.reports.empty() and not target[1].any()
    after_kv(5)
    assert pair.report() == Fetched(1, 0, True)
    pair.receiver.fetch(KVTransfer(2, 0, [NO_PAGE] * 3, 7, [NO_PAGE] * 3))
    assert pair.report() == Fetched(2, 0, True)
    assert pair.has(LAYERS, [0, 3], [8, 1]) and torch.equal(target[:, :, 3], source[:, :, 1])
    assert not (pair.target[:, :, [0, *range(2, 8)]].any() or target[:, :, [0, 1, 2, 4]].any())


def test_between_hosts_ipc_is_not_tried(fake_gpus, two_hosts, pair):
    assert pair.move(1, [0], [0])
    assert pair.links == [Linked(7, "nccl", {})]


def test_a_forced_transport_is_used_although_a_better_one_works(fake_gpus, new_pair):
    pair = new_pair(transport="gloo")
    assert pair.move(1, [0], [0])
    assert (pair.links, fake_gpus.set_ups) == ([Linked(7, "gloo", {})], ["gloo"])


@pytest.mark.parametrize(
    ("transport", "cause"), [("nccl", CHANGED), ("ipc", "the workers are on different hosts")]
)
def test_a_forced_transport_has_no_fallback(fake_gpus, two_hosts, new_pair, transport, cause):
    fake_gpus.faults = {"nccl": "lies"}
    pair = new_pair(transport=transport)
    assert not pair.move(1, [0], [0])
    assert pair.links == [Linked(7, None, {transport: cause})]
    assert "gloo" not in fake_gpus.set_ups


def test_when_no_transport_works_the_last_is_tried_again_after_a_pause(fake_gpus, new_pair):
    fake_gpus.faults = {"ipc": "fails", "nccl": "fails", "gloo": "lies"}
    pair = new_pair()
    assert not pair.move(1, [0], [0])
    failed = pair.receiver.receivers[7]
    del fake_gpus.faults["gloo"]
    assert not pair.move(2, [0], [0])
    assert pair.receiver.receivers[7] is failed

    pair.receiver._peers[7].retry_at -= PATIENCE_S
    wait_until(lambda: pair.move(3, [0], [0]), "the link to reopen")
    assert fake_gpus.set_ups == ["ipc", "nccl", "gloo", "gloo"]
    assert [(link.transport, len(link.failures)) for link in pair.links] == [(None, 3), ("gloo", 2)]


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
def test_a_worker_on_the_cpu_refuses_a_transport_for_gpus(transport):
    with pytest.raises(ConfigError, match=f"--kv-transport {transport} needs a GPU"):
        Pair(transport=transport)


@pytest.mark.parametrize(
    ("room", "loads"), [(100, [12]), (10, [9, 3]), (3, [3] * 4), (2, [2, 1] * 4), (0.5, [1] * 12)]
)
def test_ready_layers_go_together_as_far_as_a_buffer_allows(monkeypatch, fake_gpus, new_pair, room, loads):
    monkeypatch.setattr(buffers, "BUFFER_BYTES", int(room * PAGE_BYTES))
    pair = new_pair(transport="nccl")
    assert pair.move(1, [2], [0])
    fake_gpus.loads.clear()
    assert pair.move(2, [5, 0, 3], [2, 8, 1, 4])
    assert fake_gpus.loads == [pages * PAGE_BYTES for pages in loads]
