"""The real worker loop and Scheduler around a fake device, which runs a step as late as it may."""

from collections import Counter, defaultdict, deque
from types import SimpleNamespace

from core.fake_model import attend_by_window, run_pass

from sangam.core.messages import Fetched
from sangam.core.request.state import MASKED
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.step import NO_PAGE, StepResult
from sangam.engine.loop import WorkerLoop

POISON = 99  # a prompt of [POISON, n] kills its worker in pass n


class PoisonedError(Exception):
    pass


class FakeWorker:
    """It is the loop's runner and its transfer endpoint."""

    def __init__(self, capacity, builder, shortest_first=False, overlap=True):
        self.capacity = capacity
        self.scheduler = Scheduler(capacity, builder, shortest_first)
        self.inbox, self.outbox = deque(), deque()
        self.loop = WorkerLoop(self.scheduler, self, self, self.outbox.extend, overlap)
        self.alive, self.idle = True, True
        self.kv, self.window_kv = defaultdict(int), defaultdict(int)
        self.offers, self.fetches = {}, {}
        self._slots, self._launched = {}, 0
        self._queued = deque()

    def kv_rows(self, pages):
        size = self.capacity.page_size
        return [page * size + row for page in pages for row in range(size)]

    def launch(self, step, after_kv=None):
        assert sum(len(pass_.rows) for pass_ in step.passes.values()) <= self.capacity.step_rows
        assert len(step.passes) == len(step.requests), "two requests share a slot"
        self._launched += 1
        number, tokens = self._launched, []
        holders = {
            self.scheduler.sequences[request]: slot
            for request, slot in zip(step.requests, step.passes, strict=True)
        }
        self._queued.append((number, step, holders, tokens))

        def wait():
            self.run_device(number)
            return StepResult(tokens)

        return SimpleNamespace(wait=wait)

    def run_device(self, last_step):
        while self._queued and self._queued[0][0] <= last_step:
            _, step, _, result = self._queued.popleft()
            for seq in step.new_sequences:
                self._slots[seq.slot] = seq, seq.prompt + seq.canvas, [*seq.pages], [*seq.window_pages]
            for slot, *added in step.new_pages:
                for pages, more in zip(self._slots[slot][2:], added, strict=True):
                    pages += more
            for slot, pass_ in step.passes.items():
                seq, tokens, pages, window_pages = self._slots[slot]
                if seq.prompt[0] == POISON and pass_.number >= seq.prompt[1]:
                    raise PoisonedError
                tokens += [MASKED] * (len(pages) * self.capacity.page_size - len(tokens))
                if sliding := self.capacity.sliding:
                    ids, rows = [max(token, MASKED) for token in tokens], self.kv_rows(window_pages)
                    block = seq.decoding.block_length
                    attend_by_window(pass_, ids, self.window_kv, rows, block, sliding.window)
                result += run_pass(pass_, seq, tokens, self.kv, self.kv_rows(pages))

    def offer(self, hand_offs):
        for transfer in hand_offs:
            self.offers[transfer.request, transfer.attempt] = (self._launched + 1, transfer)

    def fetch(self, transfer):
        self.fetches[transfer.request, transfer.attempt] = (transfer.sender, transfer)

    def release(self, request, attempt):
        self.offers.pop((request, attempt), None)
        self.fetches.pop((request, attempt), None)

    def end_fetch(self, key, sender):
        """`sender` is None if the transfer failed."""
        _, wanted = self.fetches.pop(key)
        for kv, pages in (("kv", "pages"), ("window_kv", "window_pages")) if sender else ():
            sources, targets = (self.kv_rows(getattr(end, pages)) for end in (sender.offers[key][1], wanted))
            for source, target in zip(sources, targets, strict=False):
                if target >= 0:
                    assert source >= 0
                    getattr(self, kv)[target] = getattr(sender, kv)[source]
        self.outbox.append(Fetched(*key, succeeded=sender is not None))

    def check_pages(self):
        scheduler = self.scheduler
        seqs = {*scheduler.sequences.values(), *(seq for passes in scheduler._steps for seq, _ in passes)}
        allocated = [seq for seq in seqs if seq.slot is not None]
        for pool, name in ((scheduler.kv.pool, "pages"), (scheduler.kv.window_pool, "window_pages")):
            holders = Counter(page for seq in allocated for page in getattr(seq.table, name))
            del holders[NO_PAGE]
            assert sorted([*holders, *pool._blank, *pool._idle]) == list(range(len(pool._references)))
            assert all(count == 1 or page in pool._hashes for page, count in holders.items())
            assert pool.shared == holders.total() - len(holders)
        slots = [seq.slot for seq in allocated] + scheduler.kv._free_slots
        assert sorted(slots) == list(range(self.capacity.slots))
        for _, _, holders, _ in self._queued:
            assert all(seq.slot == slot for seq, slot in holders.items()), "freed under a running step"

    def check_empty(self):
        scheduler = self.scheduler
        assert scheduler.pages.free == self.capacity.pages
        assert scheduler.kv.window_pool.free == whole_capacity(self.capacity)[1]
        assert not (scheduler.sequences or len(scheduler.batcher) or self.offers or self.fetches)
        assert scheduler.batcher.deficit == 0
        assert capacity_left(scheduler.kv._free_capacity) == whole_capacity(self.capacity)


def capacity_left(free):
    return free.tokens, free.window_pages, free.slots, free.decode_rows


def whole_capacity(capacity):
    window_pages = capacity.sliding.pages if capacity.sliding else 0
    return capacity.pages * capacity.page_size, window_pages, capacity.slots, capacity.decode_rows
