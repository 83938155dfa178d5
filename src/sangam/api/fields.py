"""Sorts a request's fields into those that we obey, those that are harmless, and those that we refuse."""

from dataclasses import dataclass, fields
from typing import Any

from sangam.core.errors import RequestError
from sangam.params import SamplingParams
from sangam.text.checks import quote

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_SAMPLING = frozenset(item.name for item in fields(SamplingParams))
_ENVELOPE = frozenset({"model", "stream", "stream_options"})
# These never change a reply.
_IGNORED = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
# Unsupported fields, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "diffusing": (False,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "priority": (0,),
    "reasoning_effort": ("none",),
    "refresh_interval": (8,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_k": (0, -1),
    "top_logprobs": (0,),
    "top_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}
# These only narrow a random draw, so any value in range is harmless when there is none.
_HARMLESS_IF_GREEDY = {"top_p": (0, 1), "min_p": (0, 1), "top_k": (-1, 2**63 - 1)}


@dataclass(frozen=True)
class Options:
    params: SamplingParams  # with the server's defaults filled in
    stream: bool
    include_usage: bool


def parse_options(body: dict[str, Any], prompt_param: str, defaults: SamplingParams) -> Options:
    """Read everything in a generation request but its model and its prompt."""
    params = SamplingParams(**{name: body[name] for name in _SAMPLING & body.keys()}).with_defaults(defaults)
    for name, value in body.items():
        if not (name in _SAMPLING or name in _ENVELOPE or name in _IGNORED or name == prompt_param):
            _require_harmless(name, value, params.greedy)
    stream_options = body.get("stream_options", {})
    if not isinstance(stream_options, dict):
        raise RequestError(
            f"`stream_options` must be an object, not {quote(stream_options)}", "stream_options"
        )
    return Options(
        params,
        stream=parse_switch(body.get("stream"), "stream"),
        include_usage=parse_switch(stream_options.get("include_usage"), "stream_options.include_usage"),
    )


def parse_switch(value: object, name: str) -> bool:
    if value is not None and not isinstance(value, bool):
        raise RequestError(f"`{name}` must be true or false, not {quote(value)}", name)
    return bool(value)


def _require_harmless(name: str, value: object, greedy: bool) -> None:
    # 0 equals False in Python, but `logprobs: 0` asks for log-probabilities.
    neutral = _NEUTRAL.get(name, ())
    if any(value == other and isinstance(value, bool) == isinstance(other, bool) for other in neutral):
        return
    message = f"the field {quote(name)} is not supported"
    if name in _HARMLESS_IF_GREEDY:
        low, high = _HARMLESS_IF_GREEDY[name]
        if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
            raise RequestError(f"`{name}` must be a number from {low} to {high}, not {quote(value)}", name)
        if greedy:
            return
        message += " with a temperature above 0"
    raise RequestError(f"{message}: leave it out", name[:80], "unsupported_parameter")
