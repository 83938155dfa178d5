"""Speculation changes no token, commit pass or count of passes, and does save forwards."""

import functools
import math
import random
from dataclasses import replace

import pytest
from adapters import PEFT, base_of
from engines import DEVICES, Engine, expected_trace, oracle_cases, request_of, trace
from models import test_golden as golden
from oracle_requests import FOLDERS

from sangam.core.messages import Keep
from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import GuessLimits
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.settings import Settings
from sangam.engine.startup import load
from sangam.models.checkpoint import open_checkpoint
from sangam.models.sizes import cheap_rows

SMALL = golden.SMALL | {"page_size": 16}
RULES = (
    {},
    {"threshold": 0.3},
    {"factor": 0.8},
    {"steps": 12},
    {"steps": 14, "schedule": "time", "confidence": "entropy"},
    {"temperature": 0.3, "seed": 5, "top_p": 0.9},
    {"temperature": 0.2, "seed": 6, "steps": 11},
)


@functools.cache
def engine_of(name, device="cpu", speculation="off", **options):
    folder = FOLDERS.get(name) or golden.GOLDEN / name
    return Engine(folder, device, overlap=True, speculation=speculation, **SMALL | options)


def requests_for(name, rules=RULES, length=24, **fields):
    """A request for each rule, whose prompts end at different places of a block."""
    spec, requests = engine_of(name).spec, []
    prompt = (oracle_cases(name) if name in FOLDERS else golden.cases_of(name))[0]["prompt_ids"]
    for number, rule in enumerate(rules):
        own = {"block_length": spec.causal_block or 12, "gen_length": length} | fields | rule
        ids = prompt[: max(len(prompt) - number, 1)]
        if spec.causal_block:
            lead = len(ids) % own["block_length"]
            own["gen_length"] += -(length + lead) % own["block_length"]
            own |= {"causal": True, "lead": lead, "sub_block": None if "steps" in rule else spec.sub_block}
        requests.append((ids, Decoding(max_tokens=length, **own)))
    return requests


def saved_passes(engine, requests, expected):
    before = engine.speculated
    assert list(map(trace, engine.run(requests))) == list(map(trace, expected))
    return engine.speculated - before


def with_limits(engine, limits):
    """Give the engine's loop a scheduler that speculates as on another device."""
    builder = PassBuilder(engine.spec.shifted)
    engine.scheduler = engine.loop._scheduler = Scheduler(
        engine.loaded.capacity, builder, guess_limits=limits
    )
    engine.loop.commands.put(Keep("all"))
    return engine


def steps_of(engine):
    """A list that gets each step that the engine launches, and whether the one before was still in flight."""
    steps, launch = [], engine.launch

    def record(step, after_kv):
        steps.append((step, engine.loop._in_flight is not None))
        return launch(step, after_kv)

    engine.launch = record
    return steps


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", FOLDERS)
def test_the_research_codes_outputs_with_every_cache_in_one_batch(model, device):
    engine, cases = Engine(model, device, overlap=True, speculation=3), oracle_cases(model)
    cases = cases if device == "cuda" else sorted(cases, key=lambda case: case["passes"])[:24:2]
    assert list(map(trace, engine.run(map(request_of, cases)))) == list(map(expected_trace, cases))
    assert engine.speculated > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["tiny-llada", "tiny-dream", "sdar", "fast-dllm", "qwen3-bd3lm"])
def test_every_rule_with_and_without_a_temperature(name, device):
    requests = requests_for(name, length=32 if name in ("fast-dllm", "qwen3-bd3lm") else 24)
    expected = engine_of(name).run(requests)
    assert saved_passes(engine_of(name, device, 5), requests, expected) >= 10


@pytest.mark.parametrize("device", DEVICES)
def test_a_temperature_still_saves_passes(device):
    requests = requests_for("sdar", [{"temperature": 0.1, "seed": seed} for seed in range(3)])
    assert saved_passes(engine_of("sdar", device, 5), requests, engine_of("sdar").run(requests)) > 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_guess_past_the_blocks_end_leaves_right_kv_for_later_requests(device):
    engine = Engine(golden.GOLDEN / "sdar", device, overlap=True, speculation=5, **SMALL)
    requests = requests_for("sdar", [{}], 48, cache_salt="")
    [first] = engine_of("sdar").run(requests)
    crossings, record = [], engine.loop._report

    def watch(reports):
        for one in reports:
            state = engine.states[one.request]
            crossings.append(one.speculated and state.passes == state.block_first_pass)
            record([one])

    engine.loop._report = watch
    saved_passes(engine, requests, [first])
    assert any(crossings)
    prompt, decoding = first.prompt + first.canvas, Decoding(8, 8, 4, causal=True)
    saved_passes(
        engine, [(prompt, replace(decoding, cache_salt=""))], engine_of("sdar").run([(prompt, decoding)])
    )
    assert [step[1].start for step in engine.steps if 1 in step] == [48]


def test_a_prefill_may_share_a_page_that_branches_finish_in_the_same_step():
    engine = Engine(golden.GOLDEN / "sdar", speculation=1, **SMALL)
    first = RequestState.begin([5, 6, 7, 8] * 3, Decoding(8, 8, 4, causal=True, cache_salt=""))
    engine.submit(first)
    while first.block == 0:
        engine.loop.step()
    request = first.prompt + first.canvas[:4], Decoding(4, 4, 4, causal=True, cache_salt="", logprobs=0)
    engine.run([request])
    assert engine.steps[-4:].count({1: range(16, 20)}) == 1
    plain = engine_of("sdar")
    plain.run([request])
    own, expected = (one.scores[len(one.states) - 1].values() for one in (engine, plain))
    assert [score.logprob for score in own] == pytest.approx([score.logprob for score in expected], abs=1e-4)


def test_a_block_that_its_sub_blocks_do_not_divide():
    requests = requests_for("fast-dllm", [{"block_length": 12}, {"block_length": 4}])
    assert saved_passes(engine_of("fast-dllm", "cpu", 5), requests, engine_of("fast-dllm").run(requests)) > 0


def test_the_passes_saved_do_not_depend_on_the_slots_earlier_request():
    requests = requests_for("sdar", [{"block_length": 12, "steps": 24}], 36)
    engine, expected = Engine(golden.GOLDEN / "sdar", speculation=5, **SMALL), engine_of("sdar").run(requests)
    assert saved_passes(engine, requests, expected) == saved_passes(engine, requests, expected)


def test_preempted_requests_are_replayed_to_the_same_tokens():
    options = SMALL | {"kv_cache_tokens": 96, "max_model_len": 96}
    engine = Engine(golden.GOLDEN / "sdar", overlap=True, speculation=4, **options)
    requests = requests_for("sdar", RULES[::3], 40, cache_salt="")
    assert saved_passes(engine, requests, engine_of("sdar").run(requests)) > 0
    assert engine.preemptions > 0


def test_logits_that_are_not_finite_end_a_request_at_the_same_pass():
    requests, outcomes = requests_for("sdar", RULES[:3]), []
    healthy = engine_of("sdar").run(requests)[0]
    spoiled = [token for token in healthy.canvas[:16] if token not in healthy.prompt][-1]
    for speculation in ("off", 5):
        engine = Engine(golden.GOLDEN / "sdar", overlap=True, speculation=speculation, **SMALL)
        engine.loaded.weights.embedding[spoiled], engine.not_finite = math.nan, []
        outcomes.append((list(map(trace, engine.run(requests))), sorted(engine.not_finite)))
    assert outcomes[0] == outcomes[1] and 0 in engine.not_finite and engine.speculated > 0


def test_auto_on_a_cpu_is_off():
    assert engine_of("sdar", "cpu", "auto").loaded.guess_limits is None


def test_the_rows_that_count_as_cheap():
    milliseconds = {32: 7.0, 64: 7.2, 96: 7.8, 128: 8.4, 160: 10.0, 192: 11.5}
    assert cheap_rows({rows: time / 1000 for rows, time in milliseconds.items()}) == (96, 128)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["tiny-llada", "sdar"])
def test_replays_keep_their_pinned_tokens(name, device):
    """The pinned tokens are not those that the model would choose."""
    [(prompt, decoding)], states = requests_for(name, [{}]), []
    for engine in (engine_of(name), engine_of(name, device, 5)):
        state = RequestState.begin(prompt, decoding)
        offsets = state.block_offsets[:-1] or state.block_offsets
        state.commit(offsets[:3], [7, 8, 9][: len(offsets)])
        state.rewind()
        engine.submit(state)
        engine.drain()
        states.append(trace(state))
    assert states[0] == states[1] and states[0][0][0] == 7


def test_stop_tokens_infills_windows_and_options_that_rule_it_out():
    name = "tiny-llada"
    [plain] = engine_of(name).run(requests_for(name, [{}]))
    template = tuple(token if offset % 7 > 4 else -1 for offset, token in enumerate(plain.canvas[:22]))
    options = [{"stop_ids": (plain.canvas[14],)}, {"suffix_window": 2}, {"reuse_prompt": True}]
    requests = requests_for(name, [*options, {"grow_canvas": True}, {"min_tokens": 5, "stop_ids": (3,)}])
    requests.append((plain.prompt, Decoding(22, 22, 12, template=template)))
    assert saved_passes(engine_of(name, "cpu", 5), requests, engine_of(name).run(requests)) > 0
    inexact = [{"cache": "prefix"}, {"logprobs": 1}, {"repetition_penalty": 1.5}, {"stop_last": True}]
    requests = requests_for(name, inexact, 12)
    assert saved_passes(engine_of(name, "cpu", 5), requests, engine_of(name).run(requests)) == 0


@pytest.mark.parametrize(
    ("device", "ranks"),
    [("cpu", 2), *(pytest.param("cuda", ranks, marks=pytest.mark.gpu) for ranks in (1, 2))],
)
def test_tensor_parallelism(device, ranks):
    requests = requests_for("sdar", RULES[::3], 12)
    engine = Engine(golden.GOLDEN / "sdar", device, ranks=ranks, speculation=4, **SMALL)
    assert saved_passes(engine, requests, engine_of("sdar").run(requests)) > 0


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_beside_the_base_model(device):
    adapter = next(folder for folder in PEFT.values() if base_of(folder).name in FOLDERS)
    name, modules = base_of(adapter).name, (f"one={adapter}",)
    requests = requests_for(name, [{}]) + requests_for(name, [{"adapter": 1}])
    expected = engine_of(name, lora_modules=modules).run(requests)
    assert trace(expected[0]) != trace(expected[1])
    assert saved_passes(engine_of(name, device, 4, lora_modules=modules), requests, expected) > 0


@pytest.mark.parametrize("name", ["tiny-llada", "sdar"])
def test_auto_as_requests_come_and_go_in_a_small_pool(name):
    options = SMALL | {"kv_cache_tokens": 256, "speculation": 1}
    engine = Engine(FOLDERS.get(name) or golden.GOLDEN / name, overlap=True, **options)
    free_rows, draw = 40 if name == "sdar" else 48, random.Random(1)
    steps, states = steps_of(with_limits(engine, GuessLimits(256, None, free_rows))), []
    requests = requests_for(name, RULES[:2] * 3, 36)
    for number, request in enumerate(requests):
        engine.submit(state := RequestState.begin(*request))
        states.append(state)
        for _ in range(draw.randrange(6, 12) * (number < 2)):
            engine.loop.step()
    engine.drain()
    assert list(map(trace, states)) == list(map(trace, engine_of(name).run(requests)))
    assert engine.speculated > 0
    for step, _ in steps:
        assert not (step.passes and step.branches)
        assert sum(branches.rows for branches in step.branches.values()) <= free_rows


def test_small_blocks_go_on_without_the_host_even_with_no_guesses():
    engine = Engine(golden.GOLDEN / "sdar", overlap=True, speculation=1, **SMALL)
    steps = steps_of(with_limits(engine, GuessLimits(256, None, 128, only_ahead=True)))
    requests = requests_for("sdar", [{"threshold": 0.0}, {"threshold": 0.3}], 48)
    assert saved_passes(engine, requests, engine_of("sdar").run(requests)) == 0
    assert len(steps) > 12 and sum(not ahead for _, ahead in steps) <= 3


def test_auto_backs_off_while_guesses_miss():
    engine = Engine("tiny-llada", overlap=True, speculation=1, **SMALL)
    steps = steps_of(with_limits(engine, GuessLimits(256, None, 128)))
    engine.run(requests_for("tiny-llada", [{"temperature": 50.0, "block_length": 32}], 96))
    assert 12 <= sum(bool(step.branches) for step, _ in steps) < len(steps) / 3


@pytest.mark.parametrize("device", DEVICES)
def test_dummy_weights_speculate_only_at_an_assumed_rate(device):
    requests = requests_for("tiny-llada", [{"block_length": 32}], 64)
    dummy = {"load_format": "dummy", "tokens_per_pass": "2"}
    for acceptance, least, most in ((None, 0, 0), (0.0, 0, 0), (0.6, 7, 13), (1.0, 14, 14)):
        engine = Engine("tiny-llada", device, dummy_acceptance=acceptance, **dummy, **SMALL)
        steps = steps_of(engine)
        assert engine.run(requests)[0].passes == 32
        assert least <= engine.speculated <= most
        guesses = {branches.guesses for step, _ in steps for branches in step.branches.values()}
        assert guesses == (set() if acceptance is None else {3})


@pytest.mark.parametrize(("load_format", "is_off"), [("dummy", True), ("auto", False)])
def test_the_log_says_when_the_guesses_asked_for_cannot_be_made(load_format, is_off):
    model, lines = str(FOLDERS["tiny-llada"]), []
    settings = Settings(model=model, device="cpu", speculation=3, load_format=load_format, **SMALL)
    load(settings, checkpoint := open_checkpoint(settings), checkpoint.spec.vocab_size, progress=lines.append)
    assert any(line.startswith("speculation is off") for line in lines) == is_off


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiny-llada", "sdar"])
def test_auto_finds_free_rows_on_a_gpu(name):
    engine, requests = engine_of(name, "cuda", "auto"), requests_for(name, [{}])
    assert engine.loaded.guess_limits.free_rows >= 64
    assert saved_passes(engine, requests, engine_of(name).run(requests)) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiny-llada", "sdar"])
def test_graphs_of_branches_give_what_the_same_gpu_gives_without_guesses(name, monkeypatch):
    requests, engine = requests_for(name), engine_of(name, "cuda", 5)
    expected = engine_of(name, "cuda").run(requests)
    monkeypatch.setattr("sangam.engine.branches.BranchInputs", None)  # only an eager forward makes new ones
    assert saved_passes(engine, requests, expected) >= 10
    assert sum(saved_passes(engine, [one], [state]) for one, state in zip(requests, expected, strict=True))
