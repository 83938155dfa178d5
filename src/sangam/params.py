"""`SamplingParams`: what a request may ask for, over HTTP, in Python and by the flags alike."""

import dataclasses
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool

from sangam.core.errors import RequestError
from sangam.core.request.decoding import Cache, Confidence, Schedule
from sangam.core.settings import flag_of
from sangam.validation import compound
from sangam.validation.checked import Float, Int, checked, checked_as, expecting, optional
from sangam.validation.prompts import ADD_SPECIAL_TOKENS, DEFAULT_IS_NONE, REASONING_EFFORT, ReasoningEffort

_RULES = ("threshold", "steps", "factor", "sampler")
_GREEDY_BELOW = 1e-5  # dividing logits by less can overflow, and changes no choice
_MAX_INT = 2**63 - 1
NO_LIMIT = -1  # as `max_tokens`

_MaxTokens = Annotated[
    int,
    checked_as(Annotated[Int, Field(ge=1, le=_MAX_INT)] | Annotated[Int, Field(ge=NO_LIMIT, le=NO_LIMIT)]),
    expecting("a whole number from 1, or -1 for no limit"),
]
_Length = Annotated[Int, Field(ge=1, le=2**17)]
_Passes = Annotated[Int, Field(ge=1, le=16384)]
_Choices = Annotated[Int, Field(ge=1, le=128)]
_Share = Annotated[Float, Field(ge=0, le=1)]
_Penalty = Annotated[Float, Field(ge=-2, le=2)]
Alternatives = Annotated[Int, Field(ge=0, le=20)]
_FALSE_IS_NONE = BeforeValidator(lambda value: None if value is False else value)


def _flag(help: str, **limits: float) -> Any:
    """A field with a server-wide default, which a flag of the same name sets."""
    return optional(help, flag=True, **limits)


@checked
class SamplingParams:
    """The fields of a request. One left at None takes the server's default.

    A field reaches the workers if `Decoding` has one of the same name.
    """

    model: str | None = optional("The name of an adapter, or of the served model, which is the default.")
    max_tokens: _MaxTokens | None = _flag(
        "Most tokens to return. By default or at -1, the whole canvas or context."
    )
    max_completion_tokens: _MaxTokens | None = optional("Overrides max_tokens.")
    gen_length: _Length | None = _flag(
        "Canvas size, rounded up to whole blocks. By default max_tokens, or 256, as far as fits. A "
        "block-causal model's reaches to the end of the context."
    )
    grow_canvas: StrictBool | None = _flag(
        "No masks stand beyond the open block, so a reply needs no length. The default for iLLaDA."
    )
    block_length: _Length | None = _flag(
        "Positions unmasked together; 32 by default, or a block-causal model's own."
    )
    cache: Cache | None = _flag("Which KV is reused between passes; dual by default.")
    refresh_interval: _Passes | None = _flag("Passes between the refreshes of dkv; 8 by default.")
    suffix_window: Int | None = _flag(
        "Lossy: attend to only this many masks beyond the block.", ge=0, le=2**17
    )
    reuse_prompt: StrictBool | None = _flag("Lossy: compute the prompt's KV once, not at every refresh.")
    threshold: _Share | None = _flag(
        "Commit every position at least this confident. The default rule, at 0.9."
    )
    steps: _Passes | None = _flag("Instead: this many passes for the whole canvas.")
    factor: Float | None = _flag(
        "Instead: adapt the count to the confidences, by this factor.", ge=1e-6, le=1e6
    )
    sampler: str | None = _flag("Instead: the sampler of this name in --sampler-file.", max_length=256)
    sampler_options: compound.SamplerOptions | None = optional("Keyword arguments for that sampler.")
    schedule: Schedule | None = _flag("How steps shares out a block; even by default.")
    confidence: Confidence | None = _flag("What ranks positions; probability by default. Others need steps.")
    tempered_confidence: StrictBool | None = _flag("Measure confidence after temperature, top-k and top-p.")
    stop_last: StrictBool | None = _flag(
        "Rank stop tokens below all others, so that a block's text comes first."
    )
    editing_threshold: _Share | None = _flag(
        "Rewrite a token of the open block where another is more likely than this. 0.5 for LLaDA2.1 and 2.2."
    )
    max_post_steps: Int | None = _flag(
        "Most editing passes after a block's last mask is filled; 16 by default.", ge=0, le=1000
    )
    mode: Literal["speculative", "diffusion", "autoregressive"] | None = _flag(
        "How Nemotron decodes; speculative by default."
    )
    entropy_bound: Float | None = _flag("DiffusionGemma: the entropy, in nats, that a pass may accept.", ge=0)
    max_denoising_steps: _Passes | None = _flag("DiffusionGemma: most passes for a canvas.")
    t_min: Float | None = _flag("DiffusionGemma: the temperature that a canvas cools to.", ge=0, le=100)
    t_max: Float | None = _flag("DiffusionGemma: the temperature of a canvas's first pass.", ge=0, le=100)
    stability_threshold: Int | None = _flag(
        "DiffusionGemma: a canvas may end once so many passes have not changed it.", ge=0, le=16384
    )
    confidence_threshold: Float | None = _flag(
        "DiffusionGemma: a canvas may end once its mean entropy is below this.", ge=0
    )
    initial_canvas: compound.Canvas | None = optional("DiffusionGemma: the first canvas, in place of noise.")
    cfg_scale: Float | None = _flag("Classifier-free guidance, at twice the work; 0 is none.", ge=0, le=100)
    temperature: Float | None = _flag("0, the default, is greedy.", ge=0, le=100)
    top_k: Int | None = _flag("Draw from this many likeliest tokens; 0 or -1 is all.", ge=-1, le=_MAX_INT)
    top_p: _Share | None = _flag("Draw from the likeliest tokens that hold this much probability.")
    min_p: _Share | None = _flag("Draw from tokens with this share of the best one's probability.")
    presence_penalty: _Penalty | None = _flag("Lowers the logits of tokens in the reply so far.")
    frequency_penalty: _Penalty | None = _flag("The same, for each time that a token appears.")
    repetition_penalty: Float | None = _flag(
        "Divides the logits of tokens in the prompt or the reply; 1 is off.", ge=0.01, le=100
    )
    logit_bias: compound.LogitBias | None = optional("Added to these token ids' logits.")
    logprobs: Annotated[Alternatives | None, _FALSE_IS_NONE] = optional(
        "Score each token, and this many alternatives."
    )
    seed: Int | None = _flag(
        "Fixes the random draws. By default, a new one each time.", ge=-(2**63), le=2**64 - 1
    )
    ignore_eos: StrictBool | None = _flag("Do not stop at a stop token.")
    return_token_ids: StrictBool | None = _flag("Add token ids and commit passes to HTTP replies.")
    return_trajectory: StrictBool | None = _flag("Add what every pass saw and wrote, for a trainer.")
    stop: compound.Stops | None = _flag("End the reply before this text. May be repeated.")
    include_stop_str_in_output: StrictBool | None = _flag("End the text with its stop string or stop token.")
    skip_special_tokens: StrictBool | None = _flag("Leave special tokens out of the text; true by default.")
    stop_token_ids: compound.StopTokenIds | None = optional("End the reply at these tokens too.")
    min_tokens: Int | None = _flag("Do not stop within so many first tokens.", ge=0, le=2**17)
    suffix: str | None = optional("The text that follows the reply.", max_length=2**20)
    choose_length: StrictBool | None = _flag(
        "With suffix: the server chooses the gap's length, up to max_tokens, and cuts long text to fit."
    )
    response_format: compound.ResponseFormat | None = optional("JSON output, as in OpenAI's API.")
    grammar: compound.GuidedGrammar | None = optional("The reply follows this grammar, in Lark or GBNF.")
    diffusing: StrictBool | None = _flag("A stream shows the whole text after each pass, masks included.")
    priority: Int | None = _flag("Lower goes first; 0 by default.", ge=-(2**63), le=_MAX_INT)
    cache_salt: str | None = optional("Share cached prefixes only with this salt's requests.", max_length=256)
    n: _Choices | None = optional("Replies to each prompt.")
    echo: StrictBool | None = optional(
        "Begin the text with the prompt, or with the assistant's last message."
    )
    truncate_prompt_tokens: Int | None = optional("Keep only this many tokens, at the prompt's end.", ge=1)
    add_special_tokens: StrictBool | None = optional(ADD_SPECIAL_TOKENS)
    reasoning_effort: Annotated[ReasoningEffort | None, DEFAULT_IS_NONE] = _flag(REASONING_EFFORT)

    # vLLM's fields for structured output, which `prepare/grammar/constraints.py` turns into a grammar.
    guided_json: compound.GuidedJson | None = optional("A JSON schema that the reply must fit.")
    guided_choice: compound.GuidedChoice | None = optional("Texts, of which the reply must be one.")
    guided_regex: compound.GuidedRegex | None = optional("A regular expression for the whole reply.")
    guided_grammar: compound.GuidedGrammar | None = optional("Another name for grammar.")
    structured_outputs: compound.StructuredOutputs | None = optional(
        "One of json, json_object, choice, regex and grammar."
    )

    # The research scripts' names, which `prepare/aliases.py` turns into the fields above.
    max_new_tokens: _Length | None = optional("Sets gen_length and max_tokens.")
    diffusion_steps: _Passes | None = optional("Another name for steps.")
    block_size: _Length | None = optional("Another name for block_length.")
    num_return_sequences: _Choices | None = optional("Another name for n.")
    confidence_eos_eot_inf: StrictBool | None = optional("Another name for stop_last.")
    cache_reloading_step: _Passes | None = optional("Sets refresh_interval and cache.")
    cache_steps: _Passes | None = optional("Sets refresh_interval and cache.")
    remasking: Literal["low_confidence", "random"] | None = optional("Sets confidence.")
    alg: Literal["maskgit_plus", "topk_margin", "entropy", "origin", "confidence_threshold"] | None = (
        optional("Sets confidence, and schedule and tempered_confidence or threshold.")
    )
    cache_type: Literal["decoded", "prefill", "pd"] | None = optional("Sets cache and reuse_prompt.")
    enable_cache: StrictBool | None = optional("Sets cache to dkv or none.")
    dual_cache: StrictBool | None = optional("Sets cache to dual or prefix.")
    use_cache: StrictBool | None = optional("Sets cache to prefix or none.")

    def __post_init__(self) -> None:
        rules = [rule for rule in _RULES if getattr(self, rule) is not None]
        if len(rules) > 1:
            raise RequestError(f"`{rules[0]}` and `{rules[1]}` are different rules: give only one", rules[1])

    def given(self) -> dict[str, Any]:
        """The fields of this class that are set."""
        return {name: value for name, value in vars(self).items() if value is not None and name in _FIELDS}

    def with_defaults(self, defaults: "SamplingParams") -> "SamplingParams":
        """Fill in what the request left out. Its own rule replaces the server's."""
        return merged(self.given(), defaults.given())

    @property
    def greedy(self) -> bool:
        return (self.temperature or 0) < _GREEDY_BELOW


_FIELDS = {item.name: item for item in dataclasses.fields(SamplingParams)}


def merged(given: dict[str, Any], defaults: dict[str, Any]) -> SamplingParams:
    """`SamplingParams.with_defaults`, from the fields of the two."""
    replaced: set[str] = {"max_completion_tokens"} if "max_tokens" in given else set()
    if not given.keys().isdisjoint(_RULES):
        replaced.update(_RULES if "steps" in given else (*_RULES, "confidence"))
    fields = {name: defaults[name] for name in defaults.keys() - replaced} | given
    if fields.get("max_completion_tokens", fields.get("max_tokens")) == NO_LIMIT:
        fields.update(max_tokens=None, max_completion_tokens=None)
    params = SamplingParams(**fields)
    if params.confidence not in (None, "probability") and params.steps is None:
        raise RequestError(f"`confidence` {params.confidence} needs `steps`", "confidence")
    return params


def in_terms_of_flags(error: RequestError) -> str:
    """The message of an error in a field that a flag set."""
    flags = {name for name, item in _FIELDS.items() if item.metadata["flag"]}
    return re.sub(r"`(\w+)`", lambda match: flag_of(match[1]) if match[1] in flags else match[0], str(error))
