"""OpenAI's chat completions."""

import secrets
from collections import Counter, defaultdict
from typing import Any, Literal, NotRequired

from pydantic import StrictBool
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.core.errors import RequestError
from sangam.core.request.decoding import TokenScore
from sangam.params import Alternatives
from sangam.prepare.request import GenerationRequest
from sangam.protocol.answer import BaseChoice, ChoicesAnswer, GenerationBody, ResponseBody
from sangam.protocol.logprobs import RankedScore
from sangam.replies import Reply, Submission
from sangam.text.calls import ToolCall
from sangam.text.tokenizer import Tokenizer
from sangam.validation.checked import checked, optional
from sangam.validation.prompts import Chat
from sangam.validation.thinking import Thinking


@checked
class ChatBody(GenerationBody, Chat):
    """A request to answer a conversation. A null is the same as a field left out."""

    logprobs: StrictBool | None = optional("Score each token.")
    top_logprobs: Alternatives | None = optional("With logprobs: alternatives to give for each token.")
    include_reasoning: StrictBool | None = optional(
        "Return the reasoning, if it is split off; true by default."
    )

    reasoning: Thinking | None = optional("OpenRouter's form of reasoning_effort and include_reasoning.")
    thinking: Thinking | None = optional("DeepSeek's form of reasoning_effort.")
    think: Thinking | None = optional("Ollama's form of reasoning_effort.")
    enable_thinking: Thinking | None = optional("Qwen's form of reasoning_effort.")

    def __post_init__(self) -> None:
        GenerationBody.__post_init__(self)
        Chat.__post_init__(self)
        for asked in filter(None, (self.reasoning, self.thinking, self.think, self.enable_thinking)):
            if self.reasoning_effort is None:
                object.__setattr__(self, "reasoning_effort", asked.get("effort"))
            if asked.get("exclude"):
                object.__setattr__(self, "include_reasoning", False)

    def request(self) -> GenerationRequest:
        fields = self.given()
        if fields.pop("logprobs", False):
            fields["logprobs"] = self.top_logprobs or 0
        elif self.top_logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        names = {"logprobs": "top_logprobs"}
        if self.functions:
            names |= {"tools": "functions", "tool_choice": "function_call"}
        return GenerationRequest("messages", self, fields, bool(self.stream), names=names)


class _ChatScores(TypedDict):
    content: list[RankedScore]
    refusal: None


class _MadeCall(TypedDict):
    index: NotRequired[int]  # in a stream
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class _AssistantMessage(TypedDict):
    role: NotRequired[Literal["assistant"]]
    content: str | None
    reasoning_content: NotRequired[str | None]
    reasoning: NotRequired[str | None]  # the same, for newer clients
    tool_calls: NotRequired[list[_MadeCall]]
    function_call: NotRequired[dict[Literal["name", "arguments"], str]]  # in answer to `functions`
    refusal: NotRequired[None]


class _ChatChoice(BaseChoice):
    message: _AssistantMessage
    logprobs: _ChatScores | None


class _ChatChunkChoice(BaseChoice):
    delta: _AssistantMessage
    reasoning_tokens: NotRequired[int]  # with `diffusing`: how many of the final and draft tokens are thought
    logprobs: _ChatScores | None


class ChatAnswer(ChoicesAnswer):
    body_type = ChatBody
    summary = "Answer a conversation."
    whole_type, chunk_type = ResponseBody[_ChatChoice], ResponseBody[_ChatChunkChoice]
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, body: ChatBody, submission: Submission, model: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(body, submission, model, tokenizer)
        self._calls_written: Counter[int] = Counter()
        self._older_calls = bool(body.functions)
        self._shows_reasoning = body.include_reasoning is not False
        self._final_reasoning: defaultdict[int, str] = defaultdict(str)  # by choice, for `diffusing`

    def _logprobs(self, index: int, scores: list[TokenScore]) -> object:
        return {"content": list(map(self._speller.ranked, scores)), "refusal": None}

    def _content(self, reply: Reply, text: str, first: bool) -> dict[str, Any]:
        content = text if reply.tool_calls is None else text or None
        message: _AssistantMessage = (
            {"role": "assistant", "content": content} if first else {"content": content}
        )
        if reply.tool_calls and self._older_calls:
            [call] = reply.tool_calls
            message["function_call"] = {"name": call.name, "arguments": call.arguments}
        elif reply.tool_calls:
            message["tool_calls"] = [self._call(reply.index, call) for call in reply.tool_calls]
        fields: dict[str, Any] = {"delta" if self.stream else "message": message}
        if self._older_calls and reply.finish_reason == "tool_calls":
            fields["finish_reason"] = "function_call"
        if (reasoning := reply.reasoning) is not None:
            if self._params.diffusing:
                self._final_reasoning[reply.index] += reasoning
                reasoning = self._final_reasoning[reply.index] + reply.draft_reasoning
                fields["reasoning_tokens"] = reply.reasoning_tokens + reply.draft_reasoning_tokens
            if self._shows_reasoning and (reasoning or not self.stream):
                message["reasoning_content"] = message["reasoning"] = reasoning or None
        if not self.stream:
            message["refusal"] = None
        return fields

    def _call(self, choice: int, call: ToolCall) -> _MadeCall:
        made: _MadeCall = {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        if self.stream:
            made["index"] = self._calls_written[choice]
            self._calls_written[choice] += 1
        return made
