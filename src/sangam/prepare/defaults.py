"""Applies the server's defaults to a request."""

from typing import Any

from sangam.core.errors import RequestError
from sangam.params import NO_LIMIT, SamplingParams, merged
from sangam.prepare.aliases import expand_aliases
from sangam.prepare.grammar.constraints import ReplyGrammar, take_constraint
from sangam.prepare.samplers import RANKINGS

_ENDINGS = ("min_tokens", "stop_token_ids")
_NOT_WITH_INFILL = ("truncate_prompt_tokens", "suffix", "stop", "grammar", "grow_canvas", *_ENDINGS)
_NOT_WITH_GRAMMAR = ("suffix", "ignore_eos", "sampler", *_ENDINGS)


class Defaults:
    """The server-wide values of request fields. A default gives way where it would make a request fail."""

    def __init__(self, params: SamplingParams) -> None:
        self._fields = params.given()
        self.constraint = take_constraint(self._fields, expand_aliases(self._fields, None))
        self.alone = merged({}, self._fields)  # what a request without fields gets

    def apply(
        self, fields: dict[str, Any], grammar: ReplyGrammar | None, infill: bool, stream: bool
    ) -> SamplingParams:
        """`fields` holds neither aliases nor constraints, which `grammar` stands for."""
        given, defaults = fields | ({"grammar": grammar.lark} if grammar else {}), dict(self._fields)
        if infill:
            _exclude(_NOT_WITH_INFILL, "`infill`", given, defaults)
        elif grammar:
            _exclude(_NOT_WITH_GRAMMAR, "a grammar or JSON format", given, defaults)
            if grammar.is_json:  # a stop string would cut it short
                given["stop"] = ()
            elif not grammar.tool_use:  # only the request's own may end it before its grammar does
                defaults.pop("stop", None)
        if given.get("sampler"):
            _exclude(RANKINGS, "`sampler`", given, defaults)
        if given.get("suffix"):
            _exclude(("grow_canvas",), "`suffix`", given, defaults)
        if (defaults | given).get("choose_length") and (defaults | given).get("suffix") is not None:
            _exclude(("return_trajectory",), "`choose_length`, which tries several canvases", given, defaults)
        if stream and grammar and grammar.tool_use:
            _exclude(("diffusing",), "`tools`", given, defaults)
        elif not stream:
            given["diffusing"] = False
        if "min_tokens" in defaults:
            lengths = (
                given[name] for name in ("max_tokens", "max_completion_tokens", "gen_length") if name in given
            )
            defaults["min_tokens"] = min([defaults["min_tokens"], *(set(lengths) - {NO_LIMIT})])
        return merged(given, defaults)


def _exclude(names: tuple[str, ...], cause: str, given: dict[str, Any], defaults: dict[str, Any]) -> None:
    for name in names:
        defaults.pop(name, None)
        if given.get(name):
            raise RequestError(f"`{name}` cannot be used with {cause}", name)
