"""The lossy cache options in every layout, undisturbed and through the death of a worker."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from clusters import cached_cases, signal_worker, stream_trace, workers
from oracle_requests import FOLDERS
from plain_model import PlainModel
from servers import Server, wait_until

CANVAS, BLOCK = 64, 8
OPTIONS = [
    {"cache": "dual", "reuse_prompt": True},
    {"cache": "dual", "suffix_window": 12},
    {"cache": "prefix", "suffix_window": 12, "reuse_prompt": True},
    {"cache": "none", "suffix_window": 0, "reuse_prompt": True},
    {"cache": "dual", "grow_canvas": True},
    {"cache": "prefix", "grow_canvas": True, "reuse_prompt": True},
]


@pytest.mark.parametrize(
    ("model", "layout"), [("tiny-llada", "2C"), ("tiny-dream", "1P1D"), ("tiny-llada", "1P1C")]
)
def test_the_same_tokens_as_the_plain_reference(model, layout):
    plain, prompt = (
        PlainModel(FOLDERS[model]),
        max((case["prompt_ids"] for case in cached_cases(model)), key=len),
    )
    expected = [plain.generate(prompt, CANVAS, BLOCK, threshold=0.99, **options) for options in OPTIONS]
    fixed = {"prompt": prompt, "max_tokens": CANVAS, "block_length": BLOCK, "threshold": 0.99}
    bodies = [fixed | options | {"ignore_eos": True, "return_token_ids": True} for options in OPTIONS]
    flags = ("--layout", layout, "--page-size", 16, "--overflow-threshold", 100)
    with Server(FOLDERS[model], *flags) as server, ThreadPoolExecutor(len(bodies)) as threads:
        assert list(threads.map(lambda body: stream_trace(server, body), bodies)) == expected
        assert "WARNING" not in server.log

        victims, pieces = workers(server), iter(range(10**6))

        def kill_every_worker_after_the_first_block():
            if next(pieces) == BLOCK + 1:
                for victim in victims:
                    signal_worker(server, victim, signal.SIGKILL)

        others = threads.map(lambda body: stream_trace(server, body), bodies[1:])
        assert [stream_trace(server, bodies[0], kill_every_worker_after_the_first_block), *others] == expected
        assert not {worker["id"] for worker in victims} & {worker["id"] for worker in workers(server)}
        wait_until(server.is_idle, "every page to be free")
