"""Fields of other servers that Sangam does not implement: which of them are harmless, and when."""

from collections.abc import Container, Mapping
from typing import Any

from sangam.core.errors import RequestError
from sangam.text.checks import quote

# These never change a reply.
IGNORED = frozenset(
    {
        "guided_decoding_backend",
        "include_reasoning",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "return_dict_in_generate",
        "safety_identifier",
        "service_tier",
        "spaces_between_special_tokens",
        "store",
        "user",
    }
)
# Fields that are unsupported, everywhere or outside a chat, with the values at which they change nothing.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "alg_temp": (0,),
    "bad_words": ([],),
    "best_of": (1,),
    "cfg_scale": (0,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "early_stopping": (False,),
    "eps": (1e-3,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_eos_inf": (False,),
    "modalities": (["text"],),
    "num_beams": (1,),
    "output_history": (False,),
    "shift_type": ("un",),
    "skip_special_tokens": (True,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}


class UnknownFieldError(RequestError, TypeError):
    """A request has a field that would change its reply, and that Sangam would not obey."""


def without_foreign(fields: Mapping[str, Any], known: Container[str]) -> dict[str, Any]:
    """The `known` fields that are not None. Any other field must be harmless."""
    kept = {}
    for name, value in fields.items():
        if value is None:
            continue
        if name in known:
            kept[name] = value
        elif not (
            name in IGNORED or _is_neutral(name, value) or (name, value) == ("best_of", fields.get("n"))
        ):
            raise UnknownFieldError(
                f"the field {quote(name)} is not supported in this kind of request: leave it out",
                name[:80],
                "unsupported_parameter",
            )
    return kept


def _is_neutral(name: str, value: object) -> bool:
    # In Python, unlike JSON, 0 equals False.
    return any(
        value == other and isinstance(value, bool) == isinstance(other, bool)
        for other in NEUTRAL.get(name, ())
    )
