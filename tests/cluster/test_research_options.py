"""Samplers of one's own and trajectories through a real server, whose workers join, die and hand off."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from clusters import TOKEN, joined_worker, signal_worker, stream_trace, wait_for_replacement, workers
from engines import oracle_cases
from servers import PATIENCE_S, SANGAM, TINY_LLADA, Server, environment, free_port, wait_until

from sangam import LLM, AsyncLLM, ConfigError, SamplingParams
from sangam.cli.batch.running import settings_of

SAMPLERS = Path(__file__).parents[1] / "data" / "samplers.py"
PROMPT = oracle_cases("tiny-llada")[0]["prompt_ids"]
BODY = {"prompt": PROMPT, "max_tokens": 32, "block_length": 8, "return_token_ids": True, "seed": 1}
DICE = BODY | {"sampler": "dice", "ignore_eos": True}
QUESTION = [{"role": "user", "content": "Translate cat into Chinese."}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its file is gone once it has started."""
    path = shutil.copy(SAMPLERS, tmp_path_factory.mktemp("samplers"))
    port = free_port()
    flags = "--layout", "1P1D", "--cluster-token", TOKEN, "--cluster-port", port, "--kv-cache-tokens", 4096
    with Server("--sampler-file", path, *flags) as server:
        Path(path).unlink()
        server.address = f"127.0.0.1:{port}"
        yield server


def choice_of(server, body, route="/v1/completions"):
    response = server.client.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def events_of(server, body, on_event=lambda: None):
    with server.client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))["choices"][0]
                on_event()


FAULTS = {
    "raises": "raised ValueError: no luck",
    "exits": "raised SystemExit: 3",
    "nothing": "committed nothing",
    **dict.fromkeys(("none", "floats", "booleans", "matrix", "uneven"), "must return offsets and tokens"),
    "twice": "returned an offset twice",
    "written": "returned the offset 0",
    **dict.fromkeys(("mask", "negative", "huge", "stop"), "returned the token"),
    "unlisted": "raised KeyError",
}


def test_a_broken_sampler_fails_only_its_own_request(server):
    expected, before = stream_trace(server, DICE), workers(server)
    bodies = [
        BODY | {"sampler": "broken", "sampler_options": {"how": how}, "min_tokens": 8} for how in FAULTS
    ]
    bodies.append(
        BODY | {"sampler": "broken", "sampler_options": {"how": "nothing", "step": 0}, "logprobs": 1}
    )
    bodies.append(DICE | {"sampler_options": {"sides": 6}})
    with ThreadPoolExecutor(len(bodies) + 1) as clients:
        beside = clients.submit(stream_trace, server, DICE)
        responses = list(clients.map(lambda body: server.client.post("/v1/completions", json=body), bodies))
    for response, cause in zip(responses, [*FAULTS.values(), "committed nothing", "'sides'"], strict=True):
        message = response.json()["error"]["message"]
        assert response.status_code == 400 and cause in message and len(message) < 600
    assert beside.result() == expected
    wait_until(server.is_idle, "every page to be free")
    assert [one["pid"] for one in workers(server)] == [one["pid"] for one in before]
    assert 'raise ValueError("no luck' in server.log


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"sampler": str(SAMPLERS)}, "sampler"),
        ({"sampler": "random"}, "sampler"),  # a name in the file, but not in its SAMPLERS
        ({"sampler": ""}, "sampler"),
        ({"sampler": "dice", "steps": 8}, "sampler"),
        ({"sampler": "dice", "grammar": 'start: "a"'}, "sampler"),
        ({"sampler": "dice", "stop_last": True}, "stop_last"),
        ({"sampler": "dice", "max_tokens": 1025, "block_length": 1025}, "block_length"),
        ({"sampler_options": {"a": 1}}, "sampler_options"),
        ({"sampler": "dice", "sampler_options": {"a": [1]}}, "sampler_options"),
        ({"return_trajectory": True, "suffix": "a", "choose_length": True}, "return_trajectory"),
    ],
)
def test_what_cannot_work_is_refused_by_name(server, fields, param):
    response = server.client.post("/v1/completions", json=BODY | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_an_api_without_choices_refuses_a_trajectory(server):
    for route, body in (("/v1/responses", {"input": "Hi"}), ("/infill", {"input_prefix": "Hi"})):
        response = server.client.post(route, json=body | {"return_trajectory": True})
        assert response.status_code == 400 and "return_trajectory" in response.text


def test_a_trajectory_runs_past_the_stop_token_in_a_reply_and_in_a_stream(server):
    body = {"messages": QUESTION, "gen_length": 32, "steps": 32, "return_token_ids": True}
    plain = choice_of(server, body, "/v1/chat/completions")
    choice = choice_of(server, body | {"return_trajectory": True}, "/v1/chat/completions")
    trajectory = choice.pop("trajectory")
    assert choice == plain and len(plain["token_ids"]) < 32
    assert (trajectory["version"], trajectory["prompt_token_ids"]) == (1, plain["prompt_token_ids"])
    assert sorted(trajectory["commit_passes"]) == list(range(32))
    assert trajectory["token_ids"][: len(plain["token_ids"])] == plain["token_ids"]

    del body["messages"]
    body |= {"prompt": plain["prompt_token_ids"], "return_trajectory": True}
    *earlier, last = events_of(server, body | {"diffusing": True, "logprobs": 0})
    assert not any("trajectory" in event for event in earlier)
    for pass_ in last["trajectory"]["passes"]:
        assert len(pass_["writes"]["logprobs"]) == 1
        pass_["writes"]["logprobs"] = None
    assert last["trajectory"] == trajectory


def test_a_stop_string_ends_a_trajectory_with_its_block(server):
    body = BODY | {"messages": [{"role": "user", "content": "Count from 20 to 40."}], "steps": 32}
    del body["prompt"]
    whole = choice_of(server, body | {"return_trajectory": True}, "/v1/chat/completions")
    cut = choice_of(server, body | {"return_trajectory": True, "stop": "22"}, "/v1/chat/completions")
    end = -(-len(cut["token_ids"]) // 8) * 8
    assert len(cut["token_ids"]) < end < 32
    assert cut["trajectory"]["passes"] == whole["trajectory"]["passes"][:end]
    assert cut["trajectory"]["token_ids"] == whole["token_ids"][:end]


def test_a_sampler_and_its_trajectory_outlive_a_death_and_reach_later_workers(server):
    body = DICE | {"max_tokens": 128, "block_length": 32, "return_trajectory": True}
    expected, [victim] = choice_of(server, body)["trajectory"], workers(server, role="decode")
    victims = [victim]

    def kill_it_once():
        while victims:
            signal_worker(server, victims.pop(), signal.SIGKILL)

    with joined_worker(
        server.address, "--role", "decode", "--kv-cache-tokens", 4096, "--sampler-file", SAMPLERS
    ):
        assert list(events_of(server, body, kill_it_once))[-1]["trajectory"] == expected
        wait_for_replacement(server, victim, 3)
        unseen = {str(worker["pid"]) for worker in workers(server, role="decode")}
        asking = BODY | {"sampler": "broken", "sampler_options": {"how": "pid", "step": 4}}

        def all_have_sampled():
            with ThreadPoolExecutor(8) as clients:
                for one in clients.map(
                    lambda _: server.client.post("/v1/completions", json=asking), range(8)
                ):
                    unseen.discard(one.json()["error"]["message"].split()[-1])
            return not unseen

        wait_until(all_have_sampled, "the restarted and the joined worker to run a sampler")


def test_a_joining_worker_runs_only_a_sampler_file_of_its_own(server, tmp_path):
    (other := tmp_path / "other.py").write_text(SAMPLERS.read_text() + "raise SystemExit\n")
    for flags, words in (((), "give this worker a copy"), (("--sampler-file", other), "differs from")):
        with joined_worker(server.address, *flags) as worker:
            assert worker.wait(PATIENCE_S) == 1
            assert words in worker.log()


def test_a_batch_file_on_two_ranks_gives_what_the_server_does(server, tmp_path):
    body = DICE | {"return_trajectory": True}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    flags = "--sampler-file", SAMPLERS, "--tensor-parallel-size", "2", "--device", "cpu"
    command = [*SANGAM, "batch", "in.jsonl", "-o", "out.jsonl", "--model", TINY_LLADA[0], *flags]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [choice] = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"]
    assert choice["trajectory"] == choice_of(server, body)["trajectory"]


def test_a_batch_does_not_keep_results_of_an_edited_sampler(tmp_path):
    keys, path = [], tmp_path / "mine.py"
    for text in ("one", "one", "other"):
        path.write_text(text)
        keys.append(settings_of(AsyncLLM(sampler_file=path), None))
    assert keys[0] == keys[1] != keys[2]


def test_a_default_sampler_in_python_gives_way_to_a_rule_or_a_grammar(server):
    fields = {"max_tokens": 32, "block_length": 8, "seed": 1, "ignore_eos": True, "return_trajectory": True}
    with LLM(TINY_LLADA[0], device="cpu", sampler_file=SAMPLERS, sampler="dice", **fields) as llm:
        each = [SamplingParams(), SamplingParams(steps=4), SamplingParams(guided_choice=["cat"])]
        diced, stepped, forced = llm.generate([PROMPT] * 3, each)
    assert diced.trajectory.token_ids == diced.token_ids == choice_of(server, DICE)["token_ids"]
    assert (len(stepped.trajectory.passes), forced.text) == (4, "cat")


def test_a_missing_file_or_name_stops_the_start(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read --sampler-file .*No such file"):
        LLM(TINY_LLADA[0], sampler_file=tmp_path / "none.py")
    with pytest.raises(ConfigError, match="started without --sampler-file"):
        LLM(TINY_LLADA[0], sampler="dice")
