"""The real Router and fake workers, joined by ordered queues. The caller chooses what happens next."""

import itertools
from functools import partial

from core.fake_model import undisturbed
from core.fake_worker import POISON, FakeWorker, PoisonedError, capacity_left, whole_capacity
from core.generators import fitted

from sangam.core.messages import Fetched
from sangam.core.request.state import RequestState
from sangam.core.routing.router import Router
from sangam.core.scheduling.capacity import FreeCapacity


class FakeCluster:
    def __init__(self, placement, builder, shortest_first=False):
        self.router = Router(placement, self._send)
        self.workers = {}  # the dead too, since their last reports may still arrive
        self.states, self.expected, self.endings = {}, {}, {}
        self.poisonings = self.other_deaths = self.commands = 0
        self._builder, self._shortest_first = builder, shortest_first
        self._worker_ids = itertools.count()

    def join(self, role, capacity, host="a", overlap=True):
        id = next(self._worker_ids)
        self.workers[id] = FakeWorker(capacity, self._builder, self._shortest_first, overlap)
        self.router.add_worker(id, role, host, capacity)

    def submit(self, prompt, decoding, siblings=None):
        request, decoding = len(self.states), fitted(prompt, decoding)
        self.states[request] = RequestState.begin(prompt, decoding)
        self.expected[request] = undisturbed(prompt, decoding, self._builder)
        self.router.submit(request, self.states[request], siblings)
        return request

    def cancel(self, request):
        self.router.cancel(request)
        self._end(request, "cancelled")

    def kill(self, id):
        self.workers[id].alive = False
        self.other_deaths += 1

    def fail_transfer(self, id, key):
        self.workers[id].end_fetch(key, None)

    def time_out_transfer(self, req):
        self.router.report(req.receiver.id, Fetched(req.id, req.attempt, succeeded=False))

    def events(self):
        """All that could happen next without a new fault or request."""
        events = []
        for id, worker in self.workers.items():
            if worker.outbox:
                events.append(partial(self._deliver_report, id))
            if not worker.alive:
                if id in self.router.workers:
                    events.append(partial(self._notice_death, id))
                continue
            if worker.inbox:
                events.append(partial(self._deliver_command, worker))
            view, shared = self.router.workers.get(id), worker.scheduler.shared_pages
            if view and (view.doubted or view.free.shared != shared):
                events.append(partial(self.router.heard_from, id, shared))
            if not worker.idle:
                events.append(partial(self._step, worker))
            for key, (sender, _) in worker.fetches.items():
                if key in self.workers[sender].offers or not self.workers[sender].alive:
                    events.append(partial(self._transfer, worker, key))
        return events

    def run(self, random, count):
        """Returns False once nothing more can happen."""
        for _ in range(count):
            if not (events := self.events()):
                return False
            random.choice(events)()
            self.check()
        return True

    def check(self):
        router = self.router
        assert router.requests.keys() == self.states.keys() - self.endings.keys()
        assert router.waiting == sum(req.waiting for req in router.requests.values())
        for view in router.workers.values():
            self.workers[view.id].check_pages()
            reqs = [req for req in router.requests.values() if view in (req.worker, req.receiver)]
            assert view.requests == {req.id for req in reqs}
            assert view.outstanding == sum(req.outstanding for req in reqs if req.worker is view)
            assert view.sticky_requests == sum(req.sticky for req in reqs)
            prefills = [req.sticky for req in reqs if req.worker is view and req.outstanding]
            assert view.prefills == prefills.count(False)
            assert view.quarantined is None or view.requests == {view.quarantined}
            free = FreeCapacity(view.free.capacity)
            free.credit(view.free.shared)
            assert view.held == sum(req.footprint.tokens for req in reqs)
            for req in reqs:
                free.take(req.footprint)
            assert capacity_left(view.free) == capacity_left(free)
        commands = self.commands
        router._dispatch()
        assert self.commands == commands, "a request waited although a worker could take it"

    def check_at_rest(self):
        assert self.endings.keys() == self.states.keys()
        assert not (self.router.requests or self.router.waiting or self.router.transfers)
        assert not any(self.router._rounds._unbegun.values()), "a round would never end"
        for view in self.router.workers.values():
            assert not view.draining, "a drained worker was never stopped"
            assert (view.outstanding, view.held, view.quarantined) == (0, 0, None)
            assert capacity_left(view.free) == whole_capacity(view.free.capacity)
            self.workers[view.id].check_empty()
            assert self.workers[view.id].scheduler.batcher.token_budget == view.token_budget

    def _send(self, id, command):
        assert id in self.router.workers
        self.commands += 1
        self.workers[id].inbox.append(command)

    def _end(self, request, how):
        assert request not in self.endings
        self.endings[request] = how

    def _deliver_command(self, worker):
        worker.loop.commands.put(worker.inbox.popleft())
        worker.idle = False

    def _deliver_report(self, id):
        report = self.workers[id].outbox.popleft()
        state, expected = self.states[report.request], self.expected[report.request]
        block = state.block
        self.router.report(id, report)
        if state.prompt[0] == POISON and state.block > block:
            self.poisonings = 0  # the Router counts deaths during one block
        assert state.canvas[: state.settled] == expected.canvas[: state.settled]
        if state.finish_reason is not None and report.request not in self.endings:
            assert state == expected
            self._end(report.request, "finished")

    def _step(self, worker):
        try:
            worker.idle = not worker.loop.step()
        except PoisonedError:
            self._poisoned(worker)
        if worker.loop._stopped and worker.alive:
            assert not worker.scheduler.sequences, "stopped with work in hand"
            worker.alive = False

    def _transfer(self, receiver, key):
        sender = self.workers[receiver.fetches[key][0]]
        if sender.alive:
            try:
                sender.run_device(sender.offers[key][0])
            except PoisonedError:
                self._poisoned(sender)
        receiver.end_fetch(key, sender if sender.alive else None)

    def _poisoned(self, worker):
        worker.alive = False
        self.poisonings += 1

    def _notice_death(self, id):
        held = set(self.router.workers[id].requests)
        for request in self.router.lose_worker(id):
            assert held == {request}, "given up for a death that may have been another's fault"
            assert self.states[request].prompt[0] == POISON or self.other_deaths
            self._end(request, "given up")
