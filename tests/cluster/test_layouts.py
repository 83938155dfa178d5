"""Every layout gives the oracle's tokens, under load, with too little memory for all the requests."""

import pytest
from clusters import cached_cases, oracle_load, short_cases, workers
from engines import oracle_cases
from oracle_requests import FOLDERS, sample_cases
from servers import Server, wait_until

SMALL_POOL = ("--dtype", "float32", "--page-size", 16, "--kv-cache-tokens", 700, "--max-model-len", 700)
ON_GPU = ("--device", "cuda")


@pytest.mark.parametrize(
    ("model", "layout", "flags"),
    [
        ("tiny-llada", "2C", ()),
        ("tiny-dream", "2P2D", ("--routing", "round-robin")),
        ("tiny-llada", "1P1D", ("--overflow-threshold", "inf", "--ordering", "fewest-blocks")),
        ("tiny-dream", "1P2C", ("--overflow-threshold", 200, "--routing", "random", "--token-budget", 64)),
        ("tiny-llada", "1P1C", ("--overflow-threshold", 200)),
        *(
            pytest.param(model, layout, (*ON_GPU, "--overflow-threshold", 200), marks=pytest.mark.gpu)
            for model in FOLDERS
            for layout in ("1P1D", "1P1C")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "cuda" if "cuda" in value else "cpu",
)
def test_the_oracle(model, layout, flags):
    uncached = [case for case in sample_cases(model) if case["policy"] == "none"]
    cached = cached_cases(model) if layout == "2P2D" else short_cases(model)
    cases = oracle_cases(model) if "cuda" in flags else cached + uncached[:2]
    with Server(FOLDERS[model], "--layout", layout, *SMALL_POOL, *flags) as server:
        with oracle_load(server, cases):
            wait_until(lambda: server.cluster()["pending"] > 0, "requests to queue for memory")
        wait_until(lambda: all(worker["steps"] for worker in workers(server)), "every worker to have worked")
        assert "WARNING" not in server.log  # a failed transfer would fall back, and give the same tokens
        links = server.cluster()["kv_links"]
        assert bool(links) == ("P" in layout)
        assert {link["transport"] for link in links} <= {"ipc" if "cuda" in flags else "gloo"}
        assert "Traceback" not in server.log
