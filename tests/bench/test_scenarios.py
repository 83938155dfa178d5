import math

import pytest

from sangam.bench import BenchSettings
from sangam.bench.load import Request, scenario_requests, warm_up_requests
from sangam.core.errors import ConfigError


@pytest.mark.parametrize(("workload", "canvas", "passes"), [("sharegpt", 1024, 10_000), ("arxiv", 512, 5920)])
def test_saturate_is_the_work_that_the_protocol_states(workload, canvas, passes):
    requests = scenario_requests(BenchSettings(scenario="saturate", workload=workload))
    assert len(requests) == 64
    assert {(each.arrival_s, each.gen_length, each.clipped) for each in requests} == {(0, canvas, False)}
    # At 2 tokens a pass, a block of 32 is 16 passes.
    assert sum(16 * math.ceil(request.max_tokens / 32) for request in requests) == passes


def test_the_default_is_sharegpt_at_its_own_arrivals():
    requests = scenario_requests(BenchSettings())
    assert requests[0] == Request(0, 308, 541, 1024)
    assert requests[63].arrival_s == pytest.approx(62.6626 - 0.2539)


def test_rate_is_the_mean_rate_of_the_rows_sent():
    assert scenario_requests(BenchSettings(rate=4, requests=9))[-1].arrival_s == pytest.approx(2)


def test_single_is_five_fixed_requests():
    assert scenario_requests(BenchSettings(scenario="single")) == [Request(0, 800, 256, 1024)] * 5


def test_a_short_canvas_clips_outputs():
    first, second = scenario_requests(BenchSettings(gen_length=64, requests=2))
    assert (first.max_tokens, first.clipped, second.max_tokens, second.clipped) == (64, True, 53, False)


def test_warm_up_is_no_longer_than_the_shortest_request():
    assert set(warm_up_requests([Request(0, 3000, 500, 512), Request(1, 7, 20, 32)])) == {
        Request(0, 7, 32, 32)
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"scenario": "burst"}, "--scenario must be one of"),
        ({"workload": "mine.csv"}, "use --trace"),
        ({"workload": "arxiv", "trace": "mine.csv"}, "not both"),
        ({"scenario": "single", "trace": "mine.csv"}, "takes no --trace"),
        ({"scenario": "saturate", "rate": 2}, "--rate applies to --scenario open"),
        ({"rate": 0}, "--rate must be above 0"),
        ({"rate": math.nan}, "--rate must be above 0"),
        ({"requests": 0}, "--requests must be between"),
        ({"gen_length": -1}, "--gen-length must be between"),
        ({"scenario": "closed"}, "needs --concurrency"),
        ({"scenario": "open", "concurrency": 2}, "--concurrency applies to"),
        ({"concurrency": 2, "rate": 1}, "--rate applies to --scenario open, not closed"),
        ({"concurrency": 2, "burstiness": 1}, "--burstiness applies to --scenario open"),
        ({"concurrency": 0}, "--concurrency must be between"),
        ({"concurrency": 2, "swing": 0.3}, "--swing applies to --scenario open"),
        ({"swing": 33}, "--swing must be a share"),
        ({"swing": math.nan}, "--swing must be a share"),
        ({"swing_period": 100}, "needs --swing"),
        ({"swing": 0.3, "swing_period": 0}, "--swing-period must be between"),
        ({"arrivals": "gamma"}, "needs --burstiness"),
        ({"arrivals": "poisson", "burstiness": 0.5}, "applies to --arrivals gamma"),
        ({"burstiness": math.nan}, "--burstiness must be between"),
        ({"latency_target": math.inf}, "--latency-target must be above 0"),
        ({"timeout": 0}, "--timeout must be above 0"),
        ({"endpoint": "embeddings"}, "--endpoint must be one of"),
        ({"time_unit": "fortnights"}, "--time-unit must be one of"),
        ({"ttft_target": 0}, "--ttft-target must be above 0"),
        ({"seed": -1}, "--seed must be 0 or more"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        scenario_requests(BenchSettings(**flags))
