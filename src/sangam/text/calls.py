"""Spells tool calls for a template that cannot, in Qwen's form, and finds the calls in a reply."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sangam.text.call_forms import (
    BEFORE_ARGUMENTS,
    GEMMA_CALLS,
    GEMMA_QUOTE,
    JSON_CALLS,
    CallForm,
    JsonPatterns,
)
from sangam.text.call_forms import ToolCall as ToolCall  # users import it from here
from sangam.text.thoughts import GEMMA_CHANNEL, THINK_TAGS

# These give a reply its structure, so they are part of its text even where a tokenizer flags them special.
MARKERS = frozenset(
    {
        *(JSON_CALLS.tag, "</tool_call>", "<tool_response>", "</tool_response>"),
        *(GEMMA_CALLS.tag, GEMMA_CALLS.end, GEMMA_QUOTE),
        *(THINK_TAGS.opening, THINK_TAGS.closing, GEMMA_CHANNEL.opening, GEMMA_CHANNEL.closing),
    }
)


def spell_name(name: str) -> str:
    """What comes between `before_name` and the space before the arguments, in `JSON_CALLS`."""
    return f" {json.dumps(name, ensure_ascii=False)}{BEFORE_ARGUMENTS}"


def spell_call(call: ToolCall) -> str:
    form = JSON_CALLS
    return f"{form.tag}{form.before_name}{spell_name(call.name)} {call.arguments}{form.end}"


def spell_result(content: str) -> str:
    return f"<tool_response>\n{content}\n</tool_response>"


def describe_tools(tools: Sequence[Mapping[str, Any]]) -> str:
    """For the system message, where the template knows no tools. Short, since every prefill reads it."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = spell_call(ToolCall("NAME", "{...}"))
    return f"You can call these functions:\n{listing}\nTo call one, write:\n{example}"


class CallReader:
    """Splits one reply into text and whole calls, in the same way however its pieces are cut."""

    def __init__(
        self, start: str, after_text: bool, form: CallForm = JSON_CALLS, patterns: JsonPatterns | None = None
    ) -> None:
        """`start` is what the prompt already holds of the reply. With `after_text`, calls may follow text."""
        self._held = start
        self._after_text = after_text
        self._form, self._patterns = form, patterns or {}
        self.calling = self._only_text = False
        self.count = 0

    def feed(self, text: str, last: bool) -> tuple[str, list[ToolCall] | None]:
        """The text that is surely no call, and the calls now whole, or None if none has begun."""
        self._held += text
        content = "" if self.calling else self._take_content(last)
        if not self.calling:
            return content, None
        calls = []
        while (last or self._form.end in self._held) and (call := self._take_call(last)):
            calls.append(call)
        self.count += len(calls)
        return content, calls

    def _take_content(self, last: bool) -> str:
        held, tag = self._held, self._form.tag
        if not self._after_text and not tag.startswith(held[: len(tag)]):
            self._only_text = True
        if not self._only_text and (start := held.find(tag)) >= 0:
            self.calling, self._held = True, held[start:]
            return held[:start].rstrip()
        safe = len(held)
        if not (last or self._only_text):
            if (start := held.rfind("<")) >= 0 and tag.startswith(held[start:]):
                safe = start
            safe = len(held[:safe].rstrip())  # space before a call is not content
        self._held = held[safe:]
        return held[:safe]

    def _take_call(self, last: bool) -> ToolCall | None:
        """At the reply's end, a call counts if its arguments are whole, even without its closing tag."""
        form = self._form
        text = self._held.partition(form.tag + form.before_name)[2]
        try:
            call, end = form.read(text, self._patterns)
        except (ValueError, RecursionError):
            return None
        if not (last or text.startswith(form.end, end)):
            return None
        self._held = text[end + len(form.end) :]
        return call
