"""Renders a conversation with the checkpoint's chat template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sangam.core.errors import ConfigError, RequestError
from sangam.text.call_forms import JSON_CALLS, call_form_of
from sangam.text.calls import describe_tools, spell_result
from sangam.text.checks import to_json

# Dream's format, for its fine-tunes that ship without a template.
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML_TEMPLATE = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables by which templates turn thinking on
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


class Message(NamedTuple):
    role: str
    content: str
    details: Mapping[str, Any] = {}  # more keys for the template, such as `tool_call_id` or `reasoning`


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """What a template is told beside the messages."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False  # the prompt ends with that message's last character
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    reply_start: str = ""

    def user_characters(self) -> int:
        given = (("tools", self.tools), ("chat_template_kwargs", self.variables))
        return sum(len(to_json(value, param)) for param, value in given if value)


PLAIN_CHAT = ChatOptions()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for a trainer's loss. It renders as its content."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class ChatTemplate:
    """A compiled chat template. It is a stranger's program, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        # Templates are written against these options and helpers, which transformers gives them.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            named_tokens, raise_exception=_raise_exception, strftime_now=_strftime_now, tools=None
        )
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template is invalid at line {error.lineno}: {error.message}"
            ) from None
        tree = environment.parse(source)
        names = {node.name for node in tree.find_all(nodes.Name)}
        self.has_switch = not names.isdisjoint(THINKING_SWITCHES)
        self.call_form = call_form_of(source)
        self._knows_tools = "tools" in names and self.call_form.tag in source
        if not self._knows_tools:
            self.call_form = JSON_CALLS  # which `describe_tools` teaches
        self._reserved = {*_OWN_VARIABLES, *environment.globals}
        names_the_role = any(node.value == "tool" for node in tree.find_all(nodes.Const))
        self._has_tool_role = names_the_role and (self.call_form is not JSON_CALLS or self._shows_a_result())
        self._refuses_system = self._renders("user") and not self._renders("system", "user")

    def render(self, messages: list[Message], options: ChatOptions, end_marker: str) -> str:
        """`end_marker` is any text that is in no message."""
        if reserved := self._reserved.intersection(options.variables):
            raise RequestError(f"`chat_template_kwargs` may not set {min(reserved)}", "chat_template_kwargs")
        variables = {**options.variables, "add_generation_prompt": options.add_generation_prompt}
        if options.tools and self._knows_tools:
            variables["tools"] = options.tools
        elif options.tools:
            messages = _with_instruction(messages, describe_tools(options.tools))
        if not self._has_tool_role:
            messages = _with_results_as_user_turns(messages)
        if self._refuses_system:
            messages = _with_system_in_user_turns(messages)
        if not options.continue_final_message:
            return self._run(messages, variables) + options.reply_start
        # Some templates end with the next turn's header whatever they are told, so the text is cut.
        *earlier, last = messages
        marked = [*earlier, last._replace(content=last.content + end_marker)]
        text, found, _ = self._run(marked, variables | {"add_generation_prompt": False}).partition(end_marker)
        if not found:
            raise RequestError(
                "`continue_final_message` cannot work: the chat template leaves out that message's end",
                "continue_final_message",
            )
        return text

    def _shows_a_result(self) -> bool:
        """Some templates refuse or drop a result unless its call was in a format of their own."""
        result = Message("tool", "The result is 7.", {"tool_call_id": "call_0"})
        call, reply = Message("assistant", JSON_CALLS.tag), Message("assistant", "7.")
        try:
            return result.content in self._run([Message("user", "Go."), call, result, reply], {})
        except RequestError:
            return False

    def _renders(self, *roles: str) -> bool:
        try:
            self._run([Message(role, "Go.") for role in roles], {"add_generation_prompt": True})
        except RequestError:
            return False
        return True

    def _run(self, messages: list[Message], variables: dict[str, Any]) -> str:
        plain = [{"role": role, "content": content, **details} for role, content, details in messages]
        try:
            return self._template.render(variables, messages=plain)
        except Exception as error:  # a template can raise whatever an expression can
            cause = " ".join(str(error).split())[:300]
            raise RequestError(f"the model's chat template refused `messages`: {cause}", "messages") from None


def _with_results_as_user_turns(messages: list[Message]) -> list[Message]:
    """The results of parallel calls share a turn."""
    turns: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        if role == "tool":
            turns.append(Message("user", "\n".join(spell_result(result.content) for result in run)))
        else:
            turns += run
    return turns


def _with_system_in_user_turns(messages: list[Message]) -> list[Message]:
    """For a template without a system role, as iLLaDA's is. Its text joins the user's turn next to it."""
    turns: list[Message] = []
    for _, run in groupby(messages, lambda message: message.role in ("system", "user")):
        adjacent = list(run)
        if any(message.role == "system" for message in adjacent):
            adjacent = [Message("user", "\n\n".join(filter(None, (one.content for one in adjacent))))]
        turns += adjacent
    return turns


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    if messages[0].role == "system":
        return [Message("system", f"{messages[0].content}\n\n{instruction}"), *messages[1:]]
    return [Message("system", instruction), *messages]


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which a prompt must not."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
