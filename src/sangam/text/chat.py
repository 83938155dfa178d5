"""Checks a conversation and renders it with the checkpoint's chat template."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sangam.core.errors import ConfigError, RequestError
from sangam.text.checks import check_unicode, quote

MAX_MESSAGES = 16384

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

# The models know no developer role; it is OpenAI's newer name for system.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_UNSUPPORTED_KEYS = ("tool_calls", "function_call", "audio")


class Message(NamedTuple):
    role: str
    content: str


def parse_messages(messages: object) -> list[Message]:
    """Turn OpenAI-style messages into roles that templates know and plain text."""
    if not isinstance(messages, list | tuple) or not 1 <= len(messages) <= MAX_MESSAGES:
        raise RequestError(
            f"`messages` must be a list of 1 to {MAX_MESSAGES} messages, not {quote(messages)}", "messages"
        )
    return [_parse_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _parse_message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"`{where}` must have a role and a content, not be {quote(message)}", where)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(
            f"`{where}.role` must be one of {', '.join(_ROLES)}, not {quote(role)}", f"{where}.role"
        )
    for key in _UNSUPPORTED_KEYS:
        if message.get(key):
            raise RequestError(f"`{where}.{key}` is not supported", f"{where}.{key}", "unsupported_parameter")
    return Message(_ROLES[role], _parse_content(message.get("content"), f"{where}.content"))


def _parse_content(content: object, where: str) -> str:
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str):
        raise RequestError(f"`{where}` must be text or a list of text parts, not {quote(content)}", where)
    check_unicode(content, where)
    return content


def _part_text(part: object, where: str) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(text := part.get("text"), str):
        return text
    raise RequestError(
        f'`{where}` must be a text part, {{"type": "text", "text": "..."}}, not {quote(part)}', where
    )


class ChatTemplate:
    """A checkpoint's template is a stranger's program, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        # Templates are written against these options and helpers, which transformers gives them.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            named_tokens, raise_exception=_raise_exception, strftime_now=_strftime_now, tools=None
        )
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"the model's chat template is invalid at line {error.lineno}: {error.message}"
            ) from None

    def render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        try:
            return self._template.render(
                messages=[message._asdict() for message in messages],
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template can raise whatever an expression can
            cause = " ".join(str(error).split())[:300]
            raise RequestError(f"the model's chat template refused `messages`: {cause}", "messages") from None


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which a prompt must not."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
