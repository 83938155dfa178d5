"""/v1/likelihood and `cfg_scale` on a real server, and `LLM.likelihood`."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from clusters import signal_worker, stream_trace, workers
from models.tiny import write_tiny
from oracle_requests import FOLDERS
from plain_model import PlainModel
from servers import Server, wait_until

from sangam import LLM, RequestError

GOLDEN = json.loads((Path(__file__).parents[1] / "data" / "guidance" / "golden.json").read_text())
ITEMS = GOLDEN["likelihood"]
STORY = {"prompt": "Once upon a time, there was", "continuation": " a little cat named Mia."}


def score(server, **body):
    response = server.client.post("/v1/likelihood", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_scores_and_guidance_through_hand_offs_a_small_pool_and_the_death_of_every_worker():
    flags = ("--layout", "1P1D", "--page-size", 16, "--kv-cache-tokens", 400, "--dtype", "float32")
    plain, prompt = PlainModel(FOLDERS["tiny-llada"]), GOLDEN["cases"][0]["prompt_ids"]
    options = [{"cache": "dual"}, {"cache": "prefix", "reuse_prompt": True}, {"cache": "none"}]
    fixed = {"threshold": 0.99, "cfg_scale": 0.5}
    expected = [plain.generate(prompt, 48, 8, **fixed, **one) for one in options]
    fixed |= {"prompt": prompt, "max_tokens": 48, "block_length": 8, "ignore_eos": True}
    bodies = [fixed | one | {"return_token_ids": True} for one in options]
    with Server(FOLDERS["tiny-llada"], *flags) as server, ThreadPoolExecutor(4) as threads:
        for item in ITEMS:
            body = {"prompt": item["prompt_ids"], "continuation": item["continuation_ids"]}
            body["cfg_scale"] = item["cfg_scale"]
            reply = score(server, **body, masked=item["masked"][::-1])
            assert reply["token_logprobs"] == pytest.approx(item["logprobs"][::-1], abs=1e-3)
            assert reply["logprob"] == pytest.approx(sum(item["logprobs"]), abs=1e-2)
            if "expected" in item:
                reply = score(server, **body, samples=20000, seed=0)
                assert reply["logprob"] == pytest.approx(item["expected"], rel=0.01, abs=1e-3)
                assert reply["usage"]["forward_passes"] == 2 ** len(item["continuation_ids"]) - 1

        assert list(threads.map(lambda body: stream_trace(server, body), bodies)) == expected
        assert server.cluster()["kv_links"]
        assert "WARNING Worker" not in server.log
        for route, body in (("likelihood", {"continuation": [1]}), ("completions", {"max_tokens": 32})):
            refusal = server.client.post(f"/v1/{route}", json=body | {"prompt": [1] * 192, "cfg_scale": 1})
            assert "192 tokens with `cfg_scale`" in refusal.json()["error"]["message"]

        long = {"prompt": prompt, "continuation": expected[0][0], "seed": 1}
        undisturbed, victims, pieces = score(server, **long), workers(server), iter(range(10**6))
        later = []

        def kill_every_worker():
            if next(pieces) == 9:
                later.append(threads.submit(score, server, **long))
                for victim in victims:
                    signal_worker(server, victim, signal.SIGKILL)

        assert stream_trace(server, bodies[1], kill_every_worker) == expected[1]
        assert later[0].result()["logprob"] == pytest.approx(undisturbed["logprob"], abs=1e-3)
        wait_until(server.is_idle, "every page to be free")


def test_a_causal_model_scores_the_prompt_that_it_echoes(tmp_path):
    text, folder = "Once upon a time, Mia ran.", write_tiny(tmp_path, "llama")
    body = {"prompt": text, "echo": True, "logprobs": 2, "max_tokens": 2, "return_token_ids": True}
    with Server(folder, "--dtype", "float32", "--ignore-eos", "--max-model-len", 64) as server:
        [choice] = server.client.post("/v1/completions", json=body).json()["choices"]
        prompt, scores = choice["prompt_token_ids"], choice["logprobs"]
        ids = prompt + choice["token_ids"]
        expected = PlainModel(folder).logits(ids)[:-1].log_softmax(-1)
        own = expected[range(len(ids) - 1), ids[1:]].tolist()
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        assert scores["token_logprobs"][1:] == pytest.approx(own, abs=1e-3)
        best = [max(top.values()) for top in scores["top_logprobs"][1 : len(prompt)]]
        assert best == pytest.approx(expected[: len(prompt) - 1, :483].amax(-1).tolist(), abs=1e-3)
        edges = scores["text_offset"][: len(prompt) + 1]
        assert [text[low:high] for low, high in pairwise(edges)][1:] == scores["tokens"][1 : len(prompt)]

        stream = server.client.post("/v1/completions", json=body | {"stream": True})
        events = [json.loads(data)["choices"][0] for data in stream.text.split("data: ")[1:-1]]
        assert [token for event in events for token in event["logprobs"]["tokens"]] == scores["tokens"]
        reply = score(server, prompt=ids[:3], continuation=ids[3:])
        assert reply["token_logprobs"] == pytest.approx(own[2:], abs=1e-3)

        whole_context = (ids * 64)[:64]
        body |= {"prompt": [ids, whole_context, ids[:1]], "max_tokens": 0}
        reply = server.client.post("/v1/completions", json=body).json()
        alone, longest, shortest = (choice["logprobs"]["token_logprobs"] for choice in reply["choices"])
        assert (alone[1:], len(longest), shortest) == (pytest.approx(own, abs=1e-3), 64, [None])
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (0, "length")
        refusal = server.client.post("/v1/completions", json=body | {"prompt": [*whole_context, 1]})
        assert refusal.json()["error"]["code"] == "context_length_exceeded"


def test_no_tokens_give_the_echo_alone(demo):
    body = {"prompt": STORY["prompt"], "echo": True, "max_tokens": 0}
    reply = demo.client.post("/v1/completions", json=body | {"n": 2}).json()
    assert [choice["text"] for choice in reply["choices"]] == [STORY["prompt"]] * 2
    assert reply["usage"]["forward_passes"] == 0
    stream = demo.client.post("/v1/completions", json=body | {"stream": True})
    [event] = [json.loads(data)["choices"][0] for data in stream.text.split("data: ")[1:-1]]
    assert (event["text"], event["finish_reason"]) == (STORY["prompt"], "length")
    for fields, words in (({"logprobs": 0}, "/v1/likelihood"), ({"echo": False}, "`max_tokens` must be")):
        assert words in demo.client.post("/v1/completions", json=body | fields).json()["error"]["message"]


def test_a_seed_fixes_the_estimate(demo):
    first, again, other = (score(demo, **STORY, samples=8, seed=seed)["logprob"] for seed in (1, 1, 2))
    assert first == pytest.approx(again, abs=1e-4)
    assert first != pytest.approx(other, abs=1e-4)


def test_text_is_scored_as_its_tokens_wherever_the_space_is(demo):
    prompt, whole = (
        demo.client.post("/tokenize", json={"prompt": text}).json()["tokens"]
        for text in (STORY["prompt"], "".join(STORY.values()))
    )
    expected = score(demo, prompt=prompt, continuation=whole[len(prompt) :], masked=[0, 2])
    assert expected["usage"]["total_tokens"] == len(whole)
    for text in (STORY, {"prompt": STORY["prompt"] + " ", "continuation": STORY["continuation"][1:]}):
        assert score(demo, **text, masked=[0, 2]) == expected
    assert score(demo, prompt="", continuation="Mia", samples=1)["usage"]["prompt_tokens"] == 1
    bare = demo.client.post("/tokenize", json={"prompt": STORY["prompt"], "add_special_tokens": False}).json()
    assert (
        score(demo, **STORY, samples=1, add_special_tokens=False)["usage"]["prompt_tokens"] == bare["count"]
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(
            ({"continuation": value}, "continuation")
            for value in (None, "", [], [10**6], [[1]], 7, [1] * 9999)
        ),
        *(({"prompt": value}, "prompt") for value in (None, [], ["a"], {})),
        *(({"masked": value}, "masked") for value in ([], [-1], [99], [0, 0], "0", [0.5], [True])),
        ({"samples": 0}, "samples"),
        ({"samples": 2**16, "continuation": [1] * 65}, "samples"),
        ({"cfg_scale": -1}, "cfg_scale"),
        ({"temperature": 0.5}, "temperature"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_is_named(demo, fields, param):
    response = demo.client.post("/v1/likelihood", json=STORY | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_from_python_with_more_samples_than_the_queue_holds():
    items = [item for item in ITEMS if item["cfg_scale"] == 2]
    prompts, continuations, masks = (
        [item[name] for item in items] for name in ("prompt_ids", "continuation_ids", "masked")
    )
    with LLM(FOLDERS["tiny-llada"], dtype="float32", cfg_scale=2, max_pending=2, max_num_seqs=2) as llm:
        results = llm.likelihood(prompts, continuations, masked=masks)
        assert [result.token_logprobs for result in results] == [
            pytest.approx(item["logprobs"], abs=1e-3) for item in items
        ]
        one = llm.likelihood(np.array(prompts[0]), np.array(continuations[0]), samples=4000, seed=0)
        assert (one.logprob, one.token_logprobs) == (pytest.approx(items[0]["expected"], rel=0.02), None)
        [greedy, other] = llm.likelihood(ITEMS[0]["prompt_ids"], [[39], [40]], masked=[0], cfg_scale=0)
        assert (greedy.is_greedy, other.is_greedy) == (True, False)
        with pytest.raises(RequestError, match="must have one length"):
            llm.likelihood(prompts, continuations[1:])
