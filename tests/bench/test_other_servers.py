"""Servers that are not Sangam, played by a mock that takes only the fields of OpenAI's own client."""

import json
from dataclasses import dataclass, field

import pytest
from aiohttp import web
from bench.mocks import listing, serving
from openai.types import CompletionCreateParams, chat

from sangam.bench import BenchSettings, run_bench
from sangam.bench.dialects import read_reply
from sangam.bench.load import Request
from sangam.bench.outcome import Usage
from sangam.core.errors import ConfigError

FIELDS = {
    "completions": set(CompletionCreateParams.__args__[0].__annotations__),
    "chat/completions": set(chat.CompletionCreateParams.__args__[0].__annotations__),
}
MODEL = {"id": "other", "object": "model", "created": 0, "owned_by": "someone"}
ROWS = "arrival_s,prompt_tokens,output_tokens\n0,20,8\n0.01,300,50\n0.02,7,100\n"


def error(status, message, code=None):
    return web.json_response({"error": {"message": message, "param": None, "code": code}}, status=status)


@dataclass
class Strict:
    """A word is a token. Unless it is told to ignore that, a reply ends after 60."""

    routes: tuple = tuple(FIELDS)
    models: tuple | None = (MODEL,)
    also: tuple = ()
    never: tuple = ()
    token_ids: bool = True
    usage: bool = True
    faults: list = field(default_factory=list)  # statuses for the first requests
    root: str = "/v1"
    accepted: list = field(default_factory=list)

    async def answer(self, request):
        body, route = await request.json(), request.path.removeprefix(f"{self.root}/")
        if self.faults:
            return error(self.faults.pop(0), "not now")
        if request.headers.get("Authorization") != "Bearer key":
            return error(401, "Incorrect API key")
        if body["model"] != "other":
            return error(404, f"The model {body['model']} does not exist")
        if unknown := body.keys() - (FIELDS[route] - set(self.never)) - set(self.also):
            return error(400, f"Unrecognized request argument supplied: {min(unknown)}")
        prompt = body["prompt"] if route == "completions" else body["messages"][0]["content"]
        if isinstance(prompt, list) and not self.token_ids:
            return web.json_response({"detail": [{"msg": "Input should be a valid string"}]}, status=422)
        prompt_tokens = len(prompt if isinstance(prompt, list) else prompt.split())
        length = body.get("max_tokens") or body["max_completion_tokens"]
        if prompt_tokens + length > 1000:
            return error(400, "Please reduce the length", "context_length_exceeded")
        self.accepted.append(body)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": min(length, 999 if "ignore_eos" in body else 60),
        }
        return web.json_response({"choices": [{"index": 0}]} | ({"usage": usage} if self.usage else {}))


@pytest.fixture
def bench(tmp_path):
    def run(server, rows=ROWS, path="", api_key="key", **flags):
        (trace := tmp_path / "trace.csv").write_text(rows)
        routes = [web.post(f"{server.root}/{route}", server.answer) for route in server.routes]
        routes += [] if server.models is None else [listing(*server.models, root=server.root)]
        with serving(*routes) as url:
            return run_bench(BenchSettings(url=url + path, api_key=api_key, trace=trace, **flags))

    return run


@pytest.mark.parametrize(
    ("server", "fields", "prompt_type", "completion_tokens"),
    [
        (Strict(also=("ignore_eos",)), "prompt max_tokens ignore_eos", list, 158),
        (Strict(also=("ignore_eos",), faults=[500]), "prompt max_tokens ignore_eos", list, 158),
        (Strict(), "prompt max_tokens", list, 118),
        (Strict(token_ids=False), "prompt max_tokens", str, 118),
        (Strict(routes=("chat/completions",)), "messages max_tokens", None, 118),
        (
            Strict(routes=("chat/completions",), never=("max_tokens",)),
            "messages max_completion_tokens",
            None,
            118,
        ),
    ],
)
def test_each_server_gets_the_most_exact_form_that_it_takes(
    bench, server, fields, prompt_type, completion_tokens
):
    report = bench(server)
    assert (report.completed, report.prompt_tokens, report.completion_tokens) == (3, 327, completion_tokens)
    assert server.accepted[-1].keys() == {"model", "stream", "stream_options", *fields.split()}
    assert isinstance(server.accepted[-1].get("prompt"), prompt_type or type(None))
    assert (report.model, report.forward_passes, report.timings) == ("other", None, None)
    shortfall = "The server counted 118 output tokens where the rows have 158."
    assert (shortfall in report.notes) == (completion_tokens == 118)


@pytest.mark.parametrize(
    ("root", "path", "field"),
    [
        ("/v1", "/v1/", "prompt"),
        ("/v1", "/v1/chat/completions", "messages"),
        ("/openai/v1", "/openai", "prompt"),
        ("/v3", "/v3", "prompt"),
    ],
)
def test_the_url_may_be_a_root_or_a_route(bench, root, path, field):
    server = Strict(root=root)
    assert bench(server, path=path).completed == 3
    assert field in server.accepted[-1]


def test_the_model_is_chosen_by_name_or_needs_no_list(bench):
    several = ({"id": "first"}, MODEL)
    assert bench(Strict(models=several), model="other").completed == 3
    assert bench(Strict(models=None), model="other").completed == 3
    assert "lists 2 models" in bench(Strict(models=several[::-1])).notes[0]


@pytest.mark.parametrize(
    ("server", "flags", "message"),
    [
        (Strict(models=None), {}, "HTTP 404: Not Found; check --url, or name the model with --model"),
        (Strict(models=()), {}, "lists no models"),
        (Strict(), {"model": "absent"}, "The model absent does not exist"),
        (Strict(), {"api_key": "wrong"}, "refuses this API key"),
        (Strict(routes=("completions",)), {"extra_body": {"top_k": 1}}, "argument supplied: top_k"),
        (Strict(routes=("completions",)), {"endpoint": "chat"}, "refuses every form .* HTTP 404"),
    ],
)
def test_a_server_that_can_never_answer_stops_the_run_with_its_reason(bench, server, flags, message):
    with pytest.raises(ConfigError, match=message):
        bench(server, **flags)


def test_a_server_that_only_fails_gets_a_report(bench):
    report = bench(Strict(faults=[503] * 100))
    assert (report.completed, report.failed, report.failures[0].cause) == (0, 3, "HTTP 503: not now")


@pytest.mark.parametrize(("stated", "cause"), [({}, "HTTP 400"), ({"max_model_len": 1000}, "too long")])
def test_long_rows_are_counted_whether_or_not_the_limit_is_stated(bench, stated, cause):
    report = bench(Strict(models=(MODEL | stated,)), ROWS + "0.03,995,6\n0.03,995,5\n0.04,1e12,1\n")
    assert (report.completed, report.failed, report.too_long) == (4, 2, 2)
    assert report.failures[0].cause.startswith(cause)
    assert "2 failed (2 too long for the model)" in report.to_text()


def test_replies_without_counts_are_said_to_have_none(bench):
    report = bench(Strict(usage=False))
    assert (report.completed, report.prompt_tokens) == (3, 327)
    assert "3 replies had no token counts, so those asked for stand in." in report.notes


def test_null_removes_a_field(bench):
    server = Strict(also=("ignore_eos",))
    bench(server, extra_body={"ignore_eos": None, "stream": None, "temperature": 0})
    assert server.accepted[-1].keys() == {"model", "prompt", "max_tokens", "temperature"}


@pytest.mark.parametrize(
    ("status", "body", "cause", "too_long"),
    [
        (
            400,
            {"object": "error", "message": "maximum context length is 9"},
            "maximum context length is 9",
            True,
        ),
        (422, {"error": "bad input", "error_type": "validation"}, "bad input", False),
        (422, {"detail": [{"msg": "Field required"}]}, "Field required", False),
        (504, {"error": {"message": "it took too long"}}, "it took too long", False),
        (200, {"error": {"message": "upstream died"}}, "upstream died", False),
        (500, [], "Reason", False),
    ],
)
def test_every_shape_of_error_gives_its_message(status, body, cause, too_long):
    failure = read_reply(status, "Reason", json.dumps(body).encode(), Request(0, 1, 1, 1))
    assert (failure.cause, failure.too_long) == (f"HTTP {status}: {cause}", too_long)


def test_another_servers_timings_are_not_taken_for_ours():
    usage = {"prompt_tokens": 3, "completion_tokens": 4, "timings": {"prompt_ms": 5}, "forward_passes": "n/a"}
    assert read_reply(200, "OK", json.dumps({"usage": usage}).encode(), Request(0, 1, 1, 1)) == Usage(3, 4)


def test_a_server_that_refuses_streams_gets_whole_replies_and_no_first_token_target(bench):
    server = Strict(also=("ignore_eos",), never=("stream_options",))
    report = bench(server)
    assert server.accepted[-1].keys() == {"model", "prompt", "max_tokens", "ignore_eos"}
    assert (report.completed, report.ttft_s.p99) == (3, None)
    with pytest.raises(ConfigError, match="--ttft-target needs streams"):
        bench(server, ttft_target=1)
