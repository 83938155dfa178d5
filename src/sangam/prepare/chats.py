"""From a chat in OpenAI's format to what a chat template is given: turns of plain text, and options."""

import json
from collections.abc import Sequence
from copy import copy
from typing import Any

from sangam.core.errors import RequestError
from sangam.prepare.grammar.tools import ToolUse, shown_tools
from sangam.text.calls import ToolCall, spell_call
from sangam.text.chat import THINKING_SWITCHES, ChatOptions, Message
from sangam.text.checks import check_unicode, quote, to_json
from sangam.validation.prompts import Chat, ChatMessage, FunctionCall, ReasoningEffort

# What a template is told of a message, besides its role, its text and its calls.
_DETAILS = {"tool": ("name", "tool_call_id"), "assistant": ("reasoning_content", "reasoning")}


def chat_options(chat: Chat, tool_use: ToolUse | None) -> ChatOptions:
    continues = bool(chat.continue_final_message)
    opens = not continues if chat.add_generation_prompt is None else chat.add_generation_prompt
    if continues and opens:
        raise RequestError(
            "`continue_final_message` and `add_generation_prompt` cannot both be true",
            "continue_final_message",
        )
    if tool_use and tool_use.forced and not opens:
        raise RequestError("a call that `tool_choice` requires needs a turn of its own", "tool_choice")
    return ChatOptions(
        add_generation_prompt=opens,
        continue_final_message=continues,
        variables=_template_variables(chat),
        tools=shown_tools(chat),
        reply_start=tool_use.reply_start if tool_use else "",
    )


def with_effort(chat: Chat, default: ReasoningEffort | None) -> Chat:
    """The chat, with this `reasoning_effort` unless it has its own."""
    if default is None or chat.reasoning_effort is not None:
        return chat
    changed = copy(chat)  # `replace` would validate every message again
    object.__setattr__(changed, "reasoning_effort", default)
    return changed


def thinking_switch(chat: Chat) -> bool | None:
    """Whether the request turns thinking on or off. None leaves that to the template."""
    given = chat.chat_template_kwargs or {}
    for name in THINKING_SWITCHES:
        if given.get(name) is not None:
            return bool(given[name])
    return None if chat.reasoning_effort is None else chat.reasoning_effort != "none"


def _template_variables(chat: Chat) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if chat.reasoning_effort is not None:
        variables = dict.fromkeys(THINKING_SWITCHES, thinking_switch(chat))
        variables["reasoning_effort"] = chat.reasoning_effort
    return variables | (chat.chat_template_kwargs or {})


def turns_of(messages: Sequence[ChatMessage], spell_calls: bool = True) -> list[Message]:
    """The messages, with roles that templates know. Calls are in the text, or left for the template."""
    turns: list[Message] = []
    for index, message in enumerate(messages):
        turn = _turn_of(message, f"messages[{index}]", spell_calls)
        answers = turns and (turns[-1].role == "tool" or "tool_calls" in turns[-1].details)
        if turn.role == "tool" and not (spell_calls or answers):  # Gemma's template would leave it out
            raise RequestError(
                f"`messages[{index}]` is a tool's result, so it must follow a message with `tool_calls`",
                f"messages[{index}]",
            )
        turns.append(turn)
    return turns


def _turn_of(message: ChatMessage, where: str, spell_calls: bool) -> Message:
    role, text = message["role"], _text_of(message, where)
    details: dict[str, Any] = {}
    for key in _DETAILS.get(role, ()):
        if isinstance(value := message.get(key), str) and (value or role == "tool"):
            check_unicode(value, f"{where}.{key}")
            details[key] = value
    if role == "assistant" and details:  # clients send either name, and templates read either
        details = dict.fromkeys(_DETAILS[role], next(iter(details.values())))
    calls = [(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(message.get("tool_calls") or ())]
    if calls and spell_calls:
        text = "\n".join([*([text] if text else []), *(_spelled(*call) for call in calls)])
    elif calls:
        details["tool_calls"] = [_for_template(*call) for call in calls]
    # `developer` is OpenAI's newer name for `system`.
    return Message("system" if role == "developer" else role, text, details)


def _text_of(message: ChatMessage, where: str) -> str:
    text, calls = message.get("content"), message.get("tool_calls") or []
    if message["role"] != "assistant":
        if text is None and message["role"] == "user":
            raise RequestError(f"`{where}.content` is required", f"{where}.content")
        if calls:
            raise RequestError(
                f"`{where}.tool_calls` belongs in an assistant's message", f"{where}.tool_calls"
            )
    if text is None:  # as in a reply of ours that is sent back, or from a tool that returns nothing
        text = message.get("refusal") or ""
    elif isinstance(text, list):
        text = "\n".join(part["text"] if part["type"] == "text" else part["refusal"] for part in text)
    check_unicode(text, f"{where}.content")
    return text


def _spelled(call: FunctionCall, where: str) -> str:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    text = spell_call(ToolCall(name, arguments if isinstance(arguments, str) else to_json(arguments, where)))
    check_unicode(text, where)
    return text


def _for_template(call: FunctionCall, where: str) -> dict[str, Any]:
    """A template that spells a call's arguments in its own way needs them parsed."""
    given = call["function"].get("arguments") or {}
    try:
        arguments = json.loads(given if isinstance(given, str) else to_json(given, where))
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise RequestError(f"`{where}.function.arguments` must be a JSON object, not {quote(given)}", where)
    function = {"name": call["function"]["name"], "arguments": arguments}
    parsed = {"id": call.get("id"), "type": "function", "function": function}
    to_json(parsed, where)  # which refuses what is not Unicode
    return parsed
