"""The runner needs nothing but the bytes of each step, and the Scheduler nothing but those of its result."""

import io
import pickle
import re
from types import SimpleNamespace

import pytest
from engines import DEVICES, Engine, expected_trace, oracle_cases, request_of, trace
from models.tiny import write_tiny
from oracle_requests import FOLDERS

from sangam.core.request.decoding import Decoding
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.text.vocabulary import load_vocabulary

pytestmark = pytest.mark.parametrize("device", DEVICES)

PLAIN = {
    "Step",
    "NewSequence",
    "NewPages",
    "Pass",
    "Branches",
    "Commit",
    "Decoding",
    "range",
    "StepResult",
    "TokenScore",
}


class OnlyPlainData(pickle.Unpickler):
    def find_class(self, module, name):
        assert name in PLAIN
        return super().find_class(module, name)


class Serialized(Engine):
    """Its runner shares no object with its Scheduler, and must leave its copy of the step unchanged."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, overlap=True, **options)
        self.sizes = []

    def launch(self, step, after_kv):
        sent = pickle.dumps(step)
        self.sizes.append(len(sent))
        received = OnlyPlainData(io.BytesIO(sent)).load()
        pending = super().launch(received, after_kv)

        def wait():
            result = pickle.dumps(pending.wait())
            assert received == step == pickle.loads(sent)
            return OnlyPlainData(io.BytesIO(result)).load()

        return SimpleNamespace(wait=wait)


@pytest.mark.parametrize("model", FOLDERS)
def test_the_oracles_cases_match_while_slots_are_reused(model, device):
    cases = [case for case in oracle_cases(model)[::3] if sum(case["rows_per_pass"]) < 6000]
    states = Serialized(model, device, max_num_seqs=4).run(map(request_of, cases))
    assert list(map(trace, states)) == list(map(expected_trace, cases))


def test_grammars_scores_and_failures_cross_too(device):
    vocabulary = load_vocabulary(open_checkpoint(Settings(model=str(FOLDERS["tiny-llada"])), warn=False))
    prompt = oracle_cases("tiny-llada")[0]["prompt_ids"]
    options = [
        {"grammar": "start: /[0-9]{40}/", "logprobs": 2},
        {"logprobs": 0, "repetition_penalty": 1.5, "temperature": 1.0},
        {"grammar": "start: /[a-c]{40}/", "cache": "dkv"},
        {"suffix_window": 8, "reuse_prompt": True},
    ]
    requests = [(prompt, Decoding(64, 64, stop_ids=vocabulary.stop_ids, **each)) for each in options]
    settings = {"token_limit": vocabulary.token_limit, "max_num_seqs": 2}
    direct = Engine("tiny-llada", device, overlap=True, **settings)
    serialized = Serialized("tiny-llada", device, **settings)
    states = serialized.run(requests)
    assert states == direct.run(requests)
    assert serialized.scores == direct.scores
    assert [serialized.scores[0][offset].token_id for offset in range(9)] == states[0].canvas[:9]
    text = vocabulary.tokenizer.decode(states[0].canvas[: states[0].settled], skip_special=True)
    assert re.fullmatch("[0-9]{40}", text)
    with pytest.raises(AssertionError, match="the grammar could not be followed"):
        serialized.run([(prompt, Decoding(32, 32, stop_ids=vocabulary.stop_ids, grammar="start: ("))])


def test_chunked_prefills_and_shared_prefixes_cross_too(tmp_path, device):
    folder, settings = write_tiny(tmp_path, "sdar"), {"page_size": 8, "token_budget": 16, "max_num_seqs": 1}
    decoding = Decoding(16, 16, 4, causal=True, cache_salt="")
    requests = [(list(range(1, 41)) + [last] * 4, decoding) for last in (1, 2)]
    serialized = Serialized(folder, device, **settings)
    assert serialized.run(requests) == Engine(folder, device, overlap=True, **settings).run(requests)
    prefills = [[step[request] for step in serialized.steps if request in step] for request in (0, 1)]
    assert len(prefills[0]) > 1
    assert prefills[1][0].start == 40


def test_only_a_requests_first_step_carries_its_tokens(device):
    engine = Serialized("tiny-llada", device, max_model_len=1100)
    engine.run([([5] * 1000, Decoding(64, 64, steps=8))])
    assert engine.sizes[0] > 2000
    assert max(engine.sizes[1:]) < 450
