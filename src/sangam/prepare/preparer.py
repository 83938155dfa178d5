"""Turns a request into what the workers run. Every request, however it came, goes through here."""

from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from sangam.core.errors import RequestError
from sangam.core.request.state import MASKED
from sangam.params import SamplingParams
from sangam.prepare.aliases import expand_aliases
from sangam.prepare.chats import turns_of, with_effort
from sangam.prepare.decoding import Limits, resolve, resolve_echo
from sangam.prepare.defaults import Defaults
from sangam.prepare.gap import Gap, bounded, gaps_of
from sangam.prepare.grammar.bisection import compilable
from sangam.prepare.grammar.compile_queue import CompileQueue, source_key
from sangam.prepare.grammar.constraints import ReplyGrammar, build_grammar, take_constraint
from sangam.prepare.prompts import MAX_DECODED_BYTES, PromptEncoder
from sangam.prepare.reasoning import reasoning_of
from sangam.prepare.request import GenerationRequest, PreparedChoice
from sangam.prepare.sizes import MAX_ALTERNATIVES, MAX_CHOICES, check_sizes
from sangam.text.call_forms import JSON_CALLS
from sangam.text.grammar import Grammars
from sangam.text.vocabulary import Vocabulary
from sangam.validation.prompts import Chat


class _Prompt(NamedTuple):
    """A prompt's own tokens, between the special tokens that were added to it."""

    start: list[int]
    own: list[int]
    end: list[int]


class Preparer:
    """Expands aliases, builds the grammar, applies defaults, encodes the prompt and sizes the canvas."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        encoder: PromptEncoder,
        grammars: Grammars,
        defaults: Defaults,
        limits: Limits,
        max_pending: int | None = None,
    ) -> None:
        self._vocabulary, self._encoder, self._defaults, self._limits = vocabulary, encoder, defaults, limits
        self._max_pending = max_pending
        self.compile_queue = CompileQueue(grammars)

    def close(self) -> None:
        self.compile_queue.close()

    async def prepare(self, request: GenerationRequest, at_once: bool) -> list[PreparedChoice]:
        """The choices, prompt by prompt. An error names a field as the client did."""
        try:
            choices = await self._prepare(request, at_once)
            if at_once:
                check_sizes(choices, request.form)
            return choices
        except RequestError as error:
            if error.param not in request.names:
                raise
            param = request.names[error.param]
            raise RequestError(
                str(error).replace(f"`{error.param}`", f"`{param}`"), param, error.code
            ) from None

    async def _prepare(self, request: GenerationRequest, at_once: bool) -> list[PreparedChoice]:
        params, grammar, source = await self._params(request, at_once)
        count = len(request.prompt) * (params.n or 1) if request.form == "prompt" else 0
        if at_once and not request.encoded and count > MAX_CHOICES:
            raise RequestError(
                f"the prompts and `n` ask for {count} choices; the limit is {MAX_CHOICES}", "prompt"
            )
        gaps: list[Gap] = []
        if params.choose_length and params.suffix is not None and request.form == "prompt":
            params = bounded(params, self._limits)
            gaps = await gaps_of(request.prompt, params, self._encoder, self._limits, request.dry)
            encoded = [_Prompt(gap.start, gap.before + gap.left, []) for gap in gaps]
        elif request.fields.get("choose_length") and request.form != "prompt":
            raise RequestError(f"`choose_length` cannot be used with `{request.form}`", "choose_length")
        else:
            encoded = await self._encode(request, params, grammar)
        echoes = await self._echoes(request, encoded, params, at_once)
        prompts = [prompt.start + prompt.own + prompt.end for prompt in encoded]
        chat = request.prompt if isinstance(request.prompt, Chat) else None
        if grammar:
            grammar = await self._compiled(grammar, chat, prompts, at_once)
        self.compile_queue.remember(source)
        reasoning = reasoning_of(chat, prompts[0], grammar, self._vocabulary) if chat else None
        if grammar and (lark := (reasoning and reasoning.grammar) or grammar.lark) != params.grammar:
            params = replace(params, grammar=lark)
        suffix: list[int] = []
        if params.suffix and not gaps:
            suffix = await self._encoder.encode_suffix(params.suffix, self._limits.max_length)
            prompts = [prompt or self._encoder.start_of_text() for prompt in prompts]

        scored = len(prompts) * (params.n or 1) * (params.logprobs or 0)
        most = MAX_ALTERNATIVES // scored if at_once and scored else None
        choices = []
        for token_ids, echo, gap in zip_longest(prompts, echoes, gaps):
            suffix = gap.suffix_ids if gap else suffix
            start = token_ids.index(MASKED) if request.form == "infill" else len(token_ids)
            prompt, infill = token_ids[:start], token_ids[start:]
            if request.dry and not gap:
                decodings = resolve_echo(params, start, self._limits)
            else:
                decodings = resolve(
                    params, start, self._limits, request.form, suffix=suffix, infill=infill, most_scored=most
                )
            choices += [
                PreparedChoice(
                    prompt,
                    decoding,
                    params,
                    bool(infill),
                    echo,
                    grammar.tool_use if grammar else None,
                    reasoning,
                    gap,
                )
                for decoding in decodings
            ]
        return choices

    async def _compiled(
        self, grammar: ReplyGrammar, chat: Chat | None, prompts: list[list[int]], at_once: bool
    ) -> ReplyGrammar:
        """The grammar, less what cannot be enforced of any schema that is not strict."""
        if not self._vocabulary.stop_ids:
            raise RequestError("`grammar` needs a stop token, and this model has none", "grammar")

        async def check(tried: ReplyGrammar) -> None:
            reasoning = reasoning_of(chat, prompts[0], tried, self._vocabulary) if chat else None
            lark = (reasoning and reasoning.grammar) or tried.lark
            await self.compile_queue.check(lark, self._max_pending if at_once else None)

        return await compilable(grammar, check)

    async def _params(
        self, request: GenerationRequest, at_once: bool
    ) -> tuple[SamplingParams, ReplyGrammar | None, int]:
        fields, infill = dict(request.fields), request.form == "infill"
        request.names |= expand_aliases(fields, self._defaults.alone.steps)
        inherited = None if infill or "response_format" in fields else self._defaults.constraint
        constraint = take_constraint(fields, request.names) or inherited
        chat, grammar = request.prompt if isinstance(request.prompt, Chat) else None, None
        source = source_key(constraint, chat and chat.tools)
        if constraint or (chat and (chat.tools or chat.tool_choice)):
            form = self._encoder.call_form() if chat else JSON_CALLS
            build = partial(build_grammar, constraint, chat, form, self._vocabulary.thought_form)
            grammar = await self.compile_queue.build(source, build, self._max_pending if at_once else None)
        if grammar:
            request.names["grammar"] = grammar.param
        params = self._defaults.apply(fields, grammar, infill, request.stream)
        if chat:
            request.prompt = with_effort(chat, params.reasoning_effort)
        for name in ("stop", "suffix", "grammar", "echo"):
            if getattr(params, name) and self._vocabulary.tokenizer is None:
                raise RequestError(f"`{name}` needs a tokenizer, and this model has none", name)
        if params.echo and params.logprobs is not None and (chat or not self._limits.predicts_next):
            raise RequestError(
                "`echo` cannot be combined with `logprobs`, but in a causal model's completions: a diffusion "
                "model gives no left-to-right likelihood for a prompt. Score a text on /v1/likelihood",
                "echo",
                "unsupported_parameter",
            )
        return params, grammar, source

    async def _encode(
        self, request: GenerationRequest, params: SamplingParams, grammar: ReplyGrammar | None
    ) -> list[_Prompt]:
        encoder, adds = self._encoder, params.add_special_tokens
        max_tokens = None if params.truncate_prompt_tokens else self._limits.max_length
        if request.encoded:
            return [self._finish(token_ids, False, params) for token_ids in request.prompt]
        if request.form == "infill":
            token_ids = await encoder.encode_infill(
                request.prompt, self._limits.max_length, adds is not False
            )
            return [_Prompt([], token_ids, [])]
        if request.form == "messages":
            chat, tool_use = request.prompt, grammar.tool_use if grammar else None
            adds = adds if chat.add_special_tokens is None else chat.add_special_tokens
            return [self._finish(await encoder.encode_chat(chat, max_tokens, tool_use), bool(adds), params)]
        encoded = await encoder.encode(request.prompt, max_tokens, add_special_tokens=False)
        return [
            self._finish(token_ids, isinstance(given, str) and adds is not False, params)
            for given, token_ids in zip(request.prompt, encoded, strict=True)
        ]

    def _finish(self, token_ids: list[int], add_special_tokens: bool, params: SamplingParams) -> _Prompt:
        """Truncate a prompt and add its special tokens. As in transformers, those outlast truncation."""
        kept = params.truncate_prompt_tokens
        own = token_ids[-kept:] if kept else token_ids
        start, end = self._encoder.missing_special_tokens(own) if add_special_tokens else ([], [])
        if params.suffix:  # the text does not end here
            end = []
        if kept is None:
            return _Prompt(start, own, end)
        room = kept - len(start) - len(end)
        return _Prompt(start, own[-room:], end) if room > 0 else _Prompt([], own, [])

    async def _echoes(
        self, request: GenerationRequest, prompts: list[_Prompt], params: SamplingParams, at_once: bool
    ) -> list[str]:
        if request.form == "infill":  # whose reply is the whole text, with or without `echo`
            skip_special = params.skip_special_tokens is not False
            if not request.encoded:
                return [await self._encoder.opening_of(request.prompt, skip_special)]
            tokenizer, openings = (
                self._vocabulary.tokenizer,
                (own[: own.index(MASKED)] for _, own, _ in prompts),
            )
            return [tokenizer.decode(opening, skip_special) if tokenizer else "" for opening in openings]
        if not params.echo:
            return [""] * len(prompts)
        if isinstance(request.prompt, Chat):
            [last] = turns_of(request.prompt.messages[-1:])
            return [last.content if last.role == "assistant" else ""]
        echoes, room = [], MAX_DECODED_BYTES
        for given, prompt in zip(request.prompt, prompts, strict=True):
            whole = isinstance(given, str) and not params.truncate_prompt_tokens
            echoes.append(given if whole else await self._encoder.decode(prompt.own, "echo", room))
            room -= len(echoes[-1]) * at_once
        return echoes
