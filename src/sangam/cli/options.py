"""Builds flags from the fields of `Settings` and `SamplingParams`, so that the two cannot drift apart."""

import json
import logging
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

import click

from sangam.core.settings import Settings, Speculation, TokenBudget, flag_of
from sangam.params import SamplingParams

_TYPES = get_type_hints(Settings) | get_type_hints(SamplingParams)  # without pydantic's annotations

LORA_FLAGS = {"lora_modules", "enable_lora"}  # for commands whose requests can name a model


def _set_log_level(context: click.Context, option: click.Parameter, name: str) -> None:
    level = logging.getLevelNamesMapping()[name.upper()]
    logging.getLogger("sangam").setLevel(level)
    for library in ("", "uvicorn"):  # their notes are not for an operator, but their warnings are
        logging.getLogger(library).setLevel(max(level, logging.WARNING))


log_level_option = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
    default="info",
    show_default=True,
    callback=_set_log_level,
    expose_value=False,
    help="The least level that is logged, also by the workers that this starts.",
)


def add_options(*options: click.Option) -> Callable[[click.Command], click.Command]:
    """Give a command these flags, after those that it has."""

    def add_to(command: click.Command) -> click.Command:
        command.params += options
        return command

    return add_to


def model_options(without: Collection[str] = ()) -> Callable[[click.Command], click.Command]:
    """Give a command a flag for each keyword argument of `LLM`."""
    sampling = [item for item in fields(SamplingParams) if item.metadata["flag"]]
    options = [_option(item) for item in (*fields(Settings), *sampling) if item.name not in without]
    canvas = "The largest canvas without gen_length: 1024, 256 for demo, and any for a block-causal model."
    return add_options(*options, click.Option(["--max-default-gen-length"], type=int, help=canvas))


def settings_options(names: Collection[str]) -> Callable[[click.Command], click.Command]:
    """Give a command these flags of `sangam serve`."""
    return add_options(*(_option(item) for item in fields(Settings) if item.name in names))


def flags_named(names: Collection[str]) -> list[click.Option]:
    """These flags of `sangam serve`, which may be settings or the defaults of request fields."""
    return [_option(item) for item in (*fields(Settings), *fields(SamplingParams)) if item.name in names]


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the flags that were left out."""
    return {name: value for name, value in options.items() if value is not None and value != ()}


def _count_or_word(text: str) -> int | str:
    """`Settings` says which words it takes."""
    try:
        return int(text)
    except ValueError:
        return text.lower()


def repeat_lora_flag(arguments: list[str]) -> list[str]:
    """vLLM takes several adapters after one --lora-modules, where click needs the flag before each."""
    repeated: list[str] = []
    for argument in arguments:
        if repeated[-2:-1] == ["--lora-modules"] and re.match(r"\s*\{|[^-=][^=]*=", argument):
            repeated.append("--lora-modules")
        repeated.append(argument)
    return repeated


def _named_adapter(text: str) -> str:
    """vLLM's other spelling of NAME=PATH is a JSON object."""
    if not text.lstrip().startswith("{"):
        return text
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"name": str(name), "path": str(path)} if "=" not in name:
                return f"{name}={path}"
    raise ValueError('give NAME=PATH, or a JSON object with a "name" and a "path"')


def _option(item: Field[Any]) -> click.Option:
    if item.name == "lora_modules":
        flag, text = flag_of(item.name), item.metadata["help"]
        return click.Option([flag], type=_named_adapter, multiple=True, metavar="NAME=PATH...", help=text)
    hint = _TYPES[item.name]
    optional = type(None) in get_args(hint)
    kind: Any = get_args(hint)[0] if optional else hint
    if hint in (TokenBudget, Speculation):
        kind = _count_or_word
    flag = flag_of(item.name)
    if kind is bool and (item.default is True or item.name == "skip_special_tokens"):
        flag += f"/--no-{flag[2:]}"
    return click.Option(
        [flag],
        type=click.Choice(get_args(kind)) if get_origin(kind) is Literal else kind,
        metavar={TokenBudget: "N|auto", Speculation: "auto|off|N"}.get(hint),
        is_flag=True if kind is bool else None,
        multiple=any(get_origin(member) is Sequence for member in get_args(hint)),
        default=item.default,
        show_default=True,
        envvar=item.metadata.get("env"),
        show_envvar=True,
        help=item.metadata["help"],
    )
