"""`auto` in closed loop. Its targets are in benchmarks/auto.py; these are the ways it must behave."""

import statistics
from dataclasses import replace

import pytest

from sangam.bench.load import Load, Request
from sangam.bench.settings import LoadSettings
from sangam.core.messages import Assign
from sangam.core.settings import Settings
from sangam.sim.setup import Setup
from sangam.sim.simulation import Simulation


class Watched(Simulation):
    def __init__(self, requests, link_speed=None, **settings):
        self.sent = []  # time, worker, command, prefill workers
        super().__init__(Setup.choose(Settings(**settings), link_speed=link_speed), requests)
        self.outcomes = self.run()
        self.mean_s = statistics.mean(outcome.latency_s for outcome in self.outcomes)
        self.assigned = [command for _, _, command, _ in self.sent if isinstance(command, Assign)]

    def _send(self, worker, command):
        roles = [view.role for view in self.router.workers.values()]
        self.sent.append((self.events.now, worker, command, roles.count("prefill")))
        super()._send(worker, command)

    def prefill_workers(self, start, end):
        return statistics.mean(count for time, *_, count in self.sent if start <= time < end)


def workload(name, rate, count=128):
    return Load(LoadSettings(workload=name, requests=count)).requests(rate)


def steady(prompt, rate, start, end):
    return [Request(start + n / rate, prompt, 128, 128) for n in range(round((end - start) * rate))]


def test_roles_follow_the_load_there_and_back():
    run = Watched(steady(3500, 16, 0, 4) + steady(100, 40, 4, 8) + steady(3500, 2, 8, 12), layout="auto:8")
    assert run.prefill_workers(2, 4) > 4
    assert run.prefill_workers(7, 8) < 2
    assert run.prefill_workers(10, 12) == 0


def test_it_beats_colocated_workers_under_load_without_flapping():
    requests = workload("arxiv", 11)
    auto, colocated = Watched(requests, layout="auto", gpus=8), Watched(requests, gpus=8, token_budget=8192)
    assert auto.mean_s < 0.9 * colocated.mean_s
    assert 0 < auto.router.role_changes < 3 * requests[-1].arrival_s
    assert auto.router.replays == 0


def test_no_decision_depends_on_how_long_a_reply_will_be():
    short = [replace(request, max_tokens=256) for request in workload("arxiv", 30, 64)]
    varied = [replace(request, max_tokens=256 + 32 * (n % 9)) for n, request in enumerate(short)]
    runs = [Watched(requests, layout="auto:8") for requests in (short, varied)]
    first_end = min(outcome.end_s for outcome in runs[0].outcomes) - 0.01
    one, other = (
        [
            (time, worker, command if isinstance(command, Assign) else getattr(command, "request", None))
            for time, worker, command, _ in run.sent
            if time < first_end
        ]
        for run in runs
    )
    assert one == other
    assert any(isinstance(command, Assign) and command.role == "prefill" for *_, command in one)


def test_a_slow_link_sends_it_back_to_colocated_workers():
    requests = workload("arxiv", 4.5, 192)
    auto = Watched(requests, link_speed=2, layout="auto:4")
    assert auto.router.role_changes
    assert auto.mean_s < 0.6 * Watched(requests, link_speed=2, layout="3P1C").mean_s
    assert auto.mean_s < 1.35 * Watched(requests, layout="4C").mean_s


def test_small_pools_keep_enough_workers_decoding():
    requests, small = workload("sharegpt", 8), {"kv_cache_tokens": 8192}
    assert (
        Watched(requests, layout="auto:8", **small).mean_s < 1.1 * Watched(requests, gpus=8, **small).mean_s
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"layout": "auto"}, {"layout": "2C", "token_budget": 8192}, {"layout": "1P1C", "token_budget": 512}],
)
def test_a_lone_worker_and_fixed_settings_are_left_alone(settings):
    assert Watched(workload("arxiv", 50, 16), **settings).assigned == []


@pytest.mark.parametrize("settings", [{"token_budget": "auto"}, {"layout": "2C"}])
def test_the_budget_falls_for_a_burst_and_then_rises(settings):
    run = Watched(steady(3000, 100, 0, 0.16) + steady(3000, 1, 8, 9), **settings)
    budgets = [command.token_budget for command in run.assigned]
    assert 800 < min(budgets) < 1600
    assert budgets[-1] == 8192
    assert {command.role for command in run.assigned} == {"colocated"}


def test_a_lasting_overload_gets_large_mixed_steps():
    run = Watched(steady(3000, 200, 0, 1), layout="auto:2")
    assert run.prefill_workers(1, 8) == 1
    assert run.prefill_workers(15, 25) == 0
    assert [one.token_budget for time, _, one, _ in run.sent if time < 25 and type(one) is Assign][-1] == 8192


def test_a_peak_that_passes_is_not_taken_for_a_lasting_overload():
    run = Watched(steady(3000, 100, 0, 0.5) + steady(3000, 4, 0.5, 16), layout="auto:2")
    ended = sum(outcome.end_s < 15 for outcome in run.outcomes)
    assert 50 + 4 * 14.5 - ended > 2 * 16, "it is still overloaded"
    assert run.prefill_workers(12, 16) == 1


def test_a_fixed_budget_stays_while_roles_change():
    run = Watched(workload("arxiv", 6, 48), layout="auto:4", token_budget=700, prefill_token_budget=5000)
    assert {(one.role, one.token_budget) for one in run.assigned} == {("colocated", 700), ("prefill", 5000)}
