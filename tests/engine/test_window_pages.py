"""The pool of DiffusionGemma's sliding layers, against an engine that never frees or shares a page."""

import functools
import random

import pytest
from engines import DEVICES
from method_engines import GEMMA, MethodEngine, reply, trace

TEXT = random.Random(0).choices(range(5, 250), k=200)
FIELDS = {"max_tokens": 70, "max_denoising_steps": 2, "ignore_eos": True, "seed": 1}
PROMPTS = [TEXT[:150], TEXT[:3], TEXT[:151], TEXT[:77] + TEXT[:50], TEXT[1:140]]


@functools.cache
def with_one_page(device):
    return MethodEngine(GEMMA, device, page_size=512, enable_prefix_caching=False)


def expected(prompts, device="cpu"):
    return [trace(with_one_page(device).ask(prompt, **FIELDS)) for prompt in prompts]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{"page_size": 2, "token_budget": 21}, {"page_size": 16, "ranks": 2}])
def test_replies_do_not_change_when_pages_slide_are_shared_and_run_out(options, device):
    options = options | ({"page_size": 16, "ranks": 0} if device == "cuda" else {})
    engine = MethodEngine(GEMMA, device, overlap=True, kv_cache_tokens=320, **options)
    states = engine.run(engine.request(prompt, **FIELDS) for prompt in PROMPTS)
    assert list(map(trace, states)) == expected(PROMPTS, device)
    assert engine.preemptions
    assert engine.scheduler.kv.window_pool.free == engine.loaded.capacity.sliding.pages


def test_a_request_holds_only_its_window_and_a_prefix_is_reused_while_its_window_is_cached():
    engine = MethodEngine(GEMMA, page_size=4, max_num_seqs=1, token_budget=16)
    sliding, launch, held = engine.loaded.capacity.sliding, engine.launch, []
    assert sliding.pages * 4 < 150

    def watched(step, after_kv):
        held.append(sliding.pages - engine.scheduler.kv.window_pool.free)
        return launch(step, after_kv)

    def first_row(prompt):
        engine.steps.clear()
        state = engine.ask(prompt, **FIELDS)
        assert [trace(state)] == expected([prompt])
        return state, next(iter(engine.steps[0].values())).start

    engine.launch = watched
    first, _ = first_row(TEXT[:150])
    assert held[-1] <= (12 + 32) // 4 + 1  # the window and the canvas
    assert first_row(TEXT[:150] + reply(first)[:66])[1] == 212
    assert first_row(TEXT[:40])[1] == 0  # the main pool still has these pages, but their window is gone
    assert first_row(TEXT[:50])[1] > 0
