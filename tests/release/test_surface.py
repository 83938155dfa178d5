"""The commands and the Python interface still offer all that release 069f735 did. They may offer more."""

import copy
import dataclasses
import json
import pickle
from importlib import import_module

import pytest
from release import surface
from release.files import RELEASE

from sangam import AsyncLLM, Reply, RequestError, SamplingParams, TokenScore
from sangam.core.settings import Settings
from sangam.sim.setup import Setup

COMMANDS = json.loads((RELEASE / "commands.json").read_text())
TODAY = surface.commands()  # before any test, since a command keeps the help option of its first context
NAMES = json.loads((RELEASE / "python.json").read_text())
RAISED_LIMITS = {"--max-num-seqs": {"default": 256}}  # which admit all that the released defaults did

PARAMS = {"max_tokens": 8, "temperature": 0.5, "stop": ("a",), "stop_token_ids": (1,)}
REPLY = {
    "index": 0,
    "text": "Hi",
    "token_ids": [5, 6],
    "commit_passes": [-1, 0],
    "prompt_token_ids": [1],
    "finish_reason": "stop",
    "forward_passes": 1,
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_every_flag_and_argument(command):
    released, today = COMMANDS[command], TODAY[command]
    if command in ("sangam simulate", "sangam plan"):  # its default now depends on --model: see below
        today = today | {"--profile": today["--profile"] | {"default": "h100"}}
    for name, facts in released.items():
        assert name in today
        assert set(facts.get("choices", ())) <= set(today[name].get("choices", facts.get("choices", ()))), (
            name
        )
        assert "choices" in facts or "choices" not in today[name], name
        assert today[name] | {"choices": None} == facts | {"choices": None} | RAISED_LIMITS.get(name, {}), (
            name
        )
    assert [name for name in today.keys() - released if today[name].get("required")] == []


@pytest.mark.parametrize("model", [None, "llada-8b", "dream-7b"])
def test_the_released_models_are_simulated_with_the_released_default_profile(model):
    assert Setup.choose(Settings(), model=model).profile_name == "h100"


@pytest.mark.parametrize("name", NAMES)
def test_an_exported_name_is_unchanged(name):
    released, today = NAMES[name], surface.python_names()[name]
    assert today["kind"] == released["kind"]
    assert set(released.get("bases", ())) <= set(today.get("bases", ()))
    fields = released.get("fields", [])
    assert [field for field in today.get("fields", ()) if field in fields] == fields

    def by_position(arguments):
        return [each for each in arguments if not each.startswith(("keyword ", "*"))]

    old, new = released.get("arguments", []), today.get("arguments", [])
    assert set(old) <= set(new)
    assert by_position(new)[: len(by_position(old))] == by_position(old)
    assert [each for each in new if each not in old and "=" not in each and "*" not in each] == []


@pytest.mark.parametrize(
    ("module", "name"),
    [("llm", "LLM"), ("async_llm", "AsyncLLM"), ("params", "SamplingParams"), ("replies", "Reply")],
)
def test_a_class_is_still_in_its_module(module, name):
    assert getattr(import_module(f"sangam.{module}"), name) is getattr(import_module("sangam"), name)


def test_the_flags_of_a_model_are_keyword_arguments():
    """`sangam generate` and `sangam serve` share just the flags that are not about HTTP."""
    flags = {
        flag: facts for flag, facts in COMMANDS["sangam serve"].items() if flag in COMMANDS["sangam generate"]
    }
    options = {
        flag[2:].replace("-", "_"): facts.get("default")
        for flag, facts in flags.items()
        if flag.startswith("--") and flag != "--help" and "negates" not in facts
    }
    assert len(options) > 40
    AsyncLLM("demo", **options)


@pytest.mark.parametrize(
    ("cls", "values", "change"),
    [(SamplingParams, PARAMS, {"max_tokens": 9}), (Reply, REPLY, {"text": "Bye"})],
    ids=["SamplingParams", "Reply"],
)
def test_it_is_a_frozen_dataclass(cls, values, change):
    made = cls(**values)
    assert dataclasses.asdict(made).items() >= values.items()
    assert list(dataclasses.asdict(made)) == [field.name for field in dataclasses.fields(made)]
    assert cls(**dataclasses.asdict(made)) == made
    assert dataclasses.replace(made, **change) == cls(**values | change) != made
    assert copy.copy(made) == copy.deepcopy(made) == pickle.loads(pickle.dumps(made)) == made
    assert repr(made).startswith(f"{cls.__name__}(")
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(made, *next(iter(change.items())))
    with pytest.raises(TypeError):
        cls(1)
    with pytest.raises(TypeError):
        cls(**values, no_such_field=1)


def test_sampling_params_are_checked_normalised_and_hashable():
    params = SamplingParams(max_tokens=8.0, temperature=0.5, stop="a", stop_token_ids=[1])
    assert {params: "found"}[SamplingParams(**PARAMS)] == "found"
    assert params.given() == PARAMS
    assert type(params.max_tokens) is int
    assert SamplingParams(logit_bias={"1": 2}).logit_bias == {1: 2.0}
    assert SamplingParams(top_k=2).with_defaults(params) == SamplingParams(top_k=2, **PARAMS)
    assert SamplingParams().greedy and not params.greedy
    with pytest.raises(RequestError) as refused:
        dataclasses.replace(params, temperature=-1)
    assert (refused.value.param, refused.value.code) == ("temperature", None)


def test_replies_are_equal_whatever_their_timings_and_cached_tokens():
    reply = Reply(**REPLY, logprobs=[TokenScore(5, -0.5, [(6, -1.0)])])
    assert dataclasses.replace(reply, cached_tokens=1, timings=object()) == reply
    assert pickle.loads(pickle.dumps(reply)) == reply
    assert reply.completion_tokens == 1
    with pytest.raises(TypeError):
        hash(reply)  # it holds lists
