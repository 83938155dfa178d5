"""Reads --setting, and sorts its keys into those of the model, of a completion and of a likelihood."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from sangam.core.errors import ConfigError, RequestError
from sangam.core.settings import Settings, flag_of
from sangam.params import SamplingParams
from sangam.prepare.scoring import LikelihoodParams
from sangam.text.checks import quote

_OF_MODEL = {item.name for item in fields(Settings)} | {"max_default_gen_length"}
_RULES = {"threshold", "steps", "factor", "sampler"}
_UNMEASURED = {"n", "num_return_sequences", "echo", "masked"}
_OF_LIKELIHOOD = {item.name for item in fields(LikelihoodParams)}


@dataclass(frozen=True)
class EvalSetting:
    name: str
    model: dict[str, Any]  # the arguments of `AsyncLLM`
    completion: dict[str, Any]
    likelihood: dict[str, Any]


def read_settings(texts: Sequence[str], flags: dict[str, Any], remote: bool) -> list[EvalSetting]:
    """A setting's keys override the `flags`. All are checked before any model loads."""
    settings = []
    for text in texts or [""]:
        own = dict(map(_pair, filter(None, text.split(","))))
        name = str(own.pop("name", text or "default"))
        if own.keys() & _RULES:  # its rule replaces that of the flags, as a request's does a server's
            own = dict.fromkeys((*_RULES, *(() if "steps" in own else ("confidence",)))) | own
        completion = {key: value for key, value in (flags | own).items() if value is not None}
        completion.setdefault("seed", 0)  # so that all settings are judged on the same maskings and draws
        likelihood = {key: completion[key] for key in completion.keys() & _OF_LIKELIHOOD}
        # A server is asked for a model or an adapter by name. Otherwise `model` is the one to load.
        model = {
            key: completion.pop(key)
            for key in completion.keys() & _OF_MODEL - ({"model"} if remote else set())
        }
        completion.pop("samples", None)
        if remote and model:
            raise ConfigError(
                f"{flag_of(min(model))} cannot go with --url: it is set where the server starts"
            )
        if not remote:
            likelihood.pop("model", None)
            Settings(**{key: model[key] for key in model.keys() - {"max_default_gen_length"}})
        if unknown := completion.keys() & _UNMEASURED:
            raise ConfigError(f"the setting {quote(name)}: `{min(unknown)}` would spoil a task's answers")
        try:
            SamplingParams(**completion)
            LikelihoodParams(**likelihood)
        except RequestError as error:
            raise ConfigError(f"the setting {quote(name)}: {error}") from None
        settings.append(EvalSetting(name, model, completion, likelihood))
    if len({setting.name for setting in settings}) < len(settings):
        raise ConfigError("two settings have the same name")
    return settings


def _pair(text: str) -> tuple[str, Any]:
    key, found, value = map(str.strip, text.partition("="))
    if not found:
        raise ConfigError(f"--setting takes KEY=VALUE, not {quote(text)}")
    try:
        return key.replace("-", "_"), json.loads(value)
    except ValueError:
        return key.replace("-", "_"), value
