"""The controller and its placement, on a Router whose workers never answer unless told to."""

import pytest
from core.test_router import Rig, capacity

from sangam.core.messages import Assign, Decode, Prefill, Stepped
from sangam.core.request.decoding import Decoding
from sangam.core.request.state import RequestState
from sangam.core.routing.controller import _deal_roles, make_router
from sangam.core.routing.step_times import StepTimes
from sangam.core.scheduling.capacity import Capacity
from sangam.core.settings import Settings

SMALLEST_STEP = Stepped(0.006, [], [0], decode_rows=32)
LONG_PREFILL = Stepped(0.06, [0], [], prefill_rows=3000)


class AutoRig(Rig):
    def __init__(self, hosts="aaaa", **settings):
        super().__init__("1C")
        self.sent, self.now = [], 0.0
        settings = Settings(**{"layout": "auto"} | settings)
        self.router, self.controller = make_router(settings, lambda *sent: self.sent.append(sent))
        for id, host in enumerate(hosts):
            self.router.add_worker(id, "colocated", host, Capacity(10**4, 10, 64, 8192, 4096))

    def pass_time(self, seconds=3.0):
        for _ in range(round(seconds / 0.05)):
            self.now += 0.05
            self.controller.stepped(SMALLEST_STEP, self.now)
            self.controller.stepped(LONG_PREFILL, self.now)

    def roles(self):
        return "".join(worker.role[0].upper() for worker in self.router.workers.values())

    def submit_many(self, count, **options):
        return [self.submit(3000, **options) for _ in range(count)]


def test_step_times_give_the_rows_that_cost_as_much_as_the_smallest_step():
    times = StepTimes()
    for _ in range(200):
        for step in (SMALLEST_STEP, LONG_PREFILL, Stepped(0.016, [], [0], decode_rows=400)):
            times.add(step)
    assert (times.floor_s, times.free_rows, times.free_decode_rows) == pytest.approx((0.006, 300, 150))
    times.add(Stepped(5.0, [], [0], decode_rows=32))
    times.add(Stepped(0.0, [], [0], decode_rows=32))
    assert times.free_rows < 340, "one stalled step moved it far"


@pytest.mark.parametrize("settings", [{}, {"layout": "4C"}])
def test_a_load_between_the_thresholds_changes_nothing_from_either_side(settings):
    rig = AutoRig("a" * 10, **settings)
    requests = rig.submit_many(11)
    rig.pass_time()
    assert rig.commands(Assign) == []

    extra = rig.submit_many(4)
    rig.pass_time()
    assert rig.commands(Assign)
    rig.sent.clear()
    for request in extra:
        rig.router.cancel(request)
    rig.pass_time()
    assert rig.commands(Assign) == []

    for request in requests[:4]:
        rig.router.cancel(request)
    rig.pass_time()
    assert {(view.role, view.token_budget) for view in rig.router.workers.values()} == {("colocated", 8192)}


def test_one_worker_always_decodes_even_after_a_death():
    rig = AutoRig()
    rig.submit_many(20)
    rig.pass_time()
    assert rig.roles().count("C") == 1
    rig.router.lose_worker(rig.roles().index("C"))
    rig.pass_time(0.1)
    assert sorted(rig.roles()) == ["C", "P", "P"]


def test_hosts_are_split_alike():
    roles = dict.fromkeys(AutoRig("aaaabbbb").router.workers.values(), "colocated")
    for wanted, hosts in ((2, "ab"), (6, "aaabbb"), (4, "aabb"), (0, "")):
        _deal_roles(roles, wanted)
        assert "".join(worker.host for worker, role in roles.items() if role == "prefill") == hosts


@pytest.mark.parametrize("options", [{"cache": "none"}, {"reuse_prompt": True}])
def test_requests_that_stay_on_their_workers_are_not_held_back_or_split(options):
    rig = AutoRig()
    rig.submit_many(12, **options)
    assert sorted(rig.workers_sent(Prefill)) == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    rig.submit_many(12)
    assert rig.router.queued == 0
    rig.pass_time()
    assert rig.roles() == "CCCC"


def test_prefills_wait_for_a_free_worker_and_the_oldest_request_goes_first():
    rig = AutoRig("aa")
    rig.router.assign(0, "prefill", 4096)
    oldest = rig.submit(3000)
    rig.hand_off(oldest)
    newer = rig.submit_many(9)
    assert rig.router.queued == 7
    rig.commit(oldest, 1, left=True)
    rig.hand_off(newer[0])
    assert rig.workers_sent(Prefill, oldest) == [0, 0]
    assert rig.commands(Prefill, newer[-1]) == []


def test_a_long_prompt_begins_behind_only_a_few_newer_and_shorter_ones():
    rig = AutoRig("aa")
    rig.router.assign(0, "prefill", 4096)
    rig.submit_many(6)  # so that all the others queue
    long, shorter = rig.submit(3000), [rig.submit(20) for _ in range(40)]
    while rig.router.requests:
        rig.router.cancel(next(req.id for req in rig.router.requests.values() if req.worker))
    order = [command.request for _, command in rig.commands(Prefill)]
    assert [request for request in order if request >= long] == [*shorter[:29], long, *shorter[29:]]


def test_a_hand_off_with_a_receiver_outlives_a_change_of_both_roles():
    rig = Rig("1P1C")
    request = rig.submit()
    rig.start(request)
    rig.router.assign(0, "colocated", 50)
    rig.router.assign(1, "prefill", 60)
    rig.commit(request, 0)
    rig.fetched(request)
    assert rig.commands(Assign) == [(0, Assign("colocated", 50)), (1, Assign("prefill", 60))]
    assert (rig.workers_sent(Prefill), rig.workers_sent(Decode)) == ([0], [1])
    assert rig.latest(rig.submit())[0] == 1


def test_kv_that_has_no_receiver_does_not_block_a_worker_that_now_decodes():
    rig = Rig("1P", pools=[100])
    rig.router.add_worker(1, "decode", "a", capacity(100))
    rig.hand_off(rig.submit())
    stuck = rig.submit()
    rig.start(stuck)
    rig.commit(stuck, 0)
    rig.router.assign(0, "colocated", 100)
    worker, again = rig.latest(stuck)
    assert (worker, again.hand_off, again.state.passes) == (0, False, 0)
    assert rig.router.replays == 0, "it was no fault"


@pytest.mark.parametrize(("cache", "budget"), [("dual", 1200), ("prefix", 8192)])
def test_the_budget_is_not_tightened_when_decodes_would_fill_it(cache, budget):
    rig = AutoRig("aa", layout="2C")
    for request in range(12):
        rig.router.submit(request, RequestState.begin([1] * 100, Decoding(1024, 1024, cache=cache)))
    for request in range(6):
        rig.commit(request, 0)
    rig.pass_time()
    assert [view.token_budget for view in rig.router.workers.values()] == pytest.approx([budget] * 2, rel=0.2)
