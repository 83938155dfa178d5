"""Replies under a grammar are valid, whatever the model would rather say."""

import json
import re

import jsonschema
import pytest
from engines import DEVICES, Engine, oracle_cases, trace
from grammars import grammar_of_format
from oracle_requests import FOLDERS

from sangam.core.request.decoding import Decoding
from sangam.core.request.state import RequestState
from sangam.core.scheduling.overlap import OTHERS_PER_GRAMMAR
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.text.vocabulary import load_vocabulary

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 90},
        "pets": {"type": "array", "items": {"enum": ["cat", "dög", "<|eot_id|>"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
OF_SCHEMA = grammar_of_format({"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}})


class Model:
    def __init__(self, name, device):
        self.vocabulary = load_vocabulary(open_checkpoint(Settings(model=str(FOLDERS[name])), warn=False))
        self.engine = Engine(name, device, overlap=True, token_limit=self.vocabulary.token_limit)
        self.prompt = oracle_cases(name)[0]["prompt_ids"]

    def request(self, grammar, size=128, **options):
        return self.prompt, Decoding(
            size, size, grammar=grammar, stop_ids=self.vocabulary.stop_ids, **options
        )

    def text(self, state):
        return self.vocabulary.tokenizer.decode(state.canvas[: state.settled], skip_special=True)


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=FOLDERS)
def model(request, device):
    return Model(request.param, device)


def test_a_schema_holds_under_every_cache_rule_and_temperature(model):
    options = [
        {},
        {"cache": "prefix", "temperature": 1.0, "threshold": 0.0},
        {"cache": "none", "temperature": 100.0, "steps": 8},
        {"cache": "dkv", "temperature": 2.0, "factor": 1.0, "top_k": 3},
        {"block_length": 4, "temperature": 2.0, "top_p": 0.5, "reuse_prompt": True},
        {"logit_bias": tuple((token, 100.0) for token in model.vocabulary.stop_ids)},
    ]
    states = model.engine.run(model.request(OF_SCHEMA, seed=s, **option) for s, option in enumerate(options))
    for state in states:
        assert state.finish_reason == "stop"
        jsonschema.validate(json.loads(model.text(state)), SCHEMA)
        assert state.passes < state.settled  # what the grammar forces goes several tokens a pass


def test_a_grammar_that_allows_the_models_own_text_takes_confident_runs(model):
    [state] = model.engine.run([model.request("start: /[^\\x00]{1,400}/", 64, cache="none")])
    assert state.settled > 2 * state.passes
    assert state.commit_passes[: state.settled] == sorted(state.commit_passes[: state.settled])


def test_a_pass_that_overrules_the_model_takes_nothing_more_from_it(model):
    [state] = model.engine.run([model.request("start: /[0-9][^\\x00]{9,400}/", 32, threshold=0.0)])
    assert state.commit_passes[:2] == [0, 1]


def test_a_canvas_that_runs_out_gives_a_valid_beginning(model):
    [state] = model.engine.run([model.request("start: /[a-c]{500}/", 32)])
    assert state.finish_reason == "length"
    assert re.fullmatch("[a-c]{32,}", model.text(state))


def test_a_replay_in_mid_block_goes_on_within_the_grammar(model):
    request = model.request(OF_SCHEMA, temperature=2.0, seed=5)
    [whole] = model.engine.run([request])
    for passes in range(1, whole.passes, 3):
        state = RequestState.begin(*request)
        for number in range(passes):
            offsets = [offset for offset, when in enumerate(whole.commit_passes) if when == number]
            state.commit(offsets, [whole.canvas[offset] for offset in offsets])
        state.rewind()
        model.engine.submit(state)
        model.engine.drain()
        assert trace(state) == trace(whole)


def test_a_grammar_does_not_stop_the_steps_of_other_requests_from_overlapping(model, monkeypatch):
    engine, ahead = model.engine, []
    plain = model.prompt, Decoding(32, 32, steps=32)
    requests = [model.request(OF_SCHEMA, 64), plain]
    alone = [trace(engine.run([request])[0]) for request in requests]
    requests, alone = (both + both[1:] * (OTHERS_PER_GRAMMAR - 1) for both in (requests, alone))

    def launch(step, after_kv, launch=engine.launch):
        if len(engine.states) - 1 in step.requests or step.branches:
            ahead.append(engine.loop._in_flight is not None)
        return launch(step, after_kv)

    monkeypatch.setattr(engine, "launch", launch)
    assert list(map(trace, engine.run(requests))) == alone
    assert sum(ahead) > 0.7 * len(ahead)
