"""`sangam serve`."""

import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from sangam.cli.config_file import read_config
from sangam.cli.options import given, log_level_option, model_options
from sangam.core.errors import ConfigError
from sangam.text.checks import quote


def _timeout_option(flag: str, default: float, text: str) -> Callable[[Any], Any]:
    def check(context: click.Context, option: click.Parameter, seconds: float) -> float:
        if not 0.1 <= seconds <= 86400:
            raise ConfigError(f"{flag} must be from 0.1 to 86400, not {seconds:g}")
        return seconds

    return click.option(flag, type=float, default=default, show_default=True, callback=check, help=text)


@model_options(without={"model"})
@click.command()
@click.argument("model", default="demo")
@click.option("--model", "model_flag", metavar="MODEL", help="Another way to give MODEL.")
@click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    is_eager=True,
    callback=read_config,
    expose_value=False,
    help="A YAML file of these flags. The command line wins over it.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one."
)
@click.option("--root-path", default="", metavar="PREFIX", help="The path under which a proxy serves this.")
@_timeout_option("--read-timeout", 55, "Seconds that a request may take to arrive.")
# Longer than clients and load balancers keep idle connections, so that they are the ones to close them.
@_timeout_option("--keep-alive-timeout", 75, "Seconds that a connection may be idle after a response.")
@log_level_option
@click.option("--served-model-name", help="The model's name in the API. By default, MODEL.")
@click.option("--api-key", envvar="SANGAM_API_KEY", show_envvar=True, help="Require this bearer token.")
@click.option(
    "--allowed-origins",
    multiple=True,
    metavar="ORIGINS",
    help="Sites whose pages may call the API (CORS): a JSON list, a list with commas, or *. By default none.",
)
@click.option(
    "--request-log", metavar="FILE", help="Append a JSON line, without text, for each reply or score."
)
@click.option("--timeline", metavar="FILE", help="Write every worker's steps, for Perfetto.")
@click.option("--enable-tokenizer-info-endpoint", is_flag=True, help="Serve /tokenizer_info, for lm-eval.")
@click.option("--enable-admin-routes", is_flag=True, help="Serve the routes that pause and change weights.")
@click.option(
    "--admin-key",
    envvar="SANGAM_ADMIN_KEY",
    show_envvar=True,
    help="The bearer token of those routes. Off loopback, they need one.",
)
def serve(
    model: str,
    model_flag: str | None,
    root_path: str,
    served_model_name: str | None,
    api_key: str | None,
    enable_admin_routes: bool,
    admin_key: str | None,
    allowed_origins: tuple[str, ...],
    **options: Any,
) -> None:
    """Serve MODEL over an OpenAI-compatible API.

    MODEL is a hub id, a folder, or demo (a bundled toy, and the default). The flags from --max-tokens on
    are defaults for the request fields of the same names.
    """
    model, root_path = _chosen_model(model, model_flag), _checked_prefix(root_path)
    api_key, admin_key = _checked_key(api_key, "--api-key"), _checked_key(admin_key, "--admin-key")
    if enable_admin_routes:
        if admin_key is not None and admin_key == api_key:
            raise ConfigError("--admin-key must differ from --api-key, which every client has")
        options["enable_sleep_mode"] = True

    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there are logs to reopen

    from sangam.async_llm import AsyncLLM

    flags = ("host", "port", "read_timeout", "keep_alive_timeout", "request_log", "timeline")
    http = {flag: options.pop(flag) for flag in flags}
    http["tokenizer_info"] = options.pop("enable_tokenizer_info_endpoint")
    llm = AsyncLLM(model, **given(options))

    # Only now, so that a wrong value is reported at once.
    from sangam.protocol.models import served_names
    from sangam.server.cors import parse_origins
    from sangam.server.lifecycle import ServerOptions, run_server

    server = ServerOptions(
        model_name=served_names(served_model_name or model, llm.settings)[0],
        root_path=root_path,
        api_key=api_key,
        admin_routes=enable_admin_routes,
        admin_key=admin_key if enable_admin_routes else None,
        allowed_origins=parse_origins(allowed_origins),
        **http,
    )
    raise SystemExit(run_server(llm, server))


def _checked_key(key: str | None, flag: str) -> str | None:
    """A key read from a file ends in a newline, which no header can carry."""
    if key is not None and not key.strip():
        raise ConfigError(f"{flag} is empty: give a key, or leave the flag out to require none")
    return key and key.strip()


def _chosen_model(argument: str, flag: str | None) -> str:
    """MODEL wins over the `model` of a config file."""
    source_of = click.get_current_context().get_parameter_source
    if source_of("model") is not ParameterSource.COMMANDLINE:
        return argument if flag is None else flag
    if source_of("model_flag") is ParameterSource.COMMANDLINE and flag != argument:
        raise ConfigError(f"the model is given twice, as {quote(argument)} and as --model {quote(flag)}")
    return argument


def _checked_prefix(root_path: str) -> str:
    prefix = f"/{root_path.strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/(?!\.\.?(/|$))[\w.~@:+=,-]+)*", prefix, re.ASCII):
        raise ConfigError(f"--root-path takes a path such as /llm/v2, not {quote(root_path)}")
    return prefix
