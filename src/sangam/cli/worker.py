"""`sangam worker`."""

import logging
from dataclasses import fields
from typing import Any, get_args

import click

from sangam.cli.options import given, log_level_option
from sangam.core.layout import Role
from sangam.core.settings import TOKEN_VARIABLE, Settings

_SETTINGS = {item.name: item for item in fields(Settings)}


@click.command()
@click.option(
    "--join", required=True, metavar="HOST:PORT", help="The server's --cluster-host and --cluster-port."
)
@click.option(
    "--role",
    type=click.Choice(get_args(Role)),
    default="colocated",
    show_default=True,
    help="Whether it runs prefills, decodes or both.",
)
@click.option(
    "--cluster-token",
    required=True,
    envvar=TOKEN_VARIABLE,
    show_envvar=True,
    help="The server's --cluster-token.",
)
@click.option("--device", help="auto, cpu, cuda or cuda:N. Under Slurm, N is by default SLURM_LOCALID.")
@click.option("--model", help="Where this host has the server's model. By default, where the server has it.")
@click.option("--tokenizer", help="Likewise, where this host has the server's tokenizer.")
@click.option("--sampler-file", metavar="FILE", help="This host's copy of the server's, if that has one.")
@click.option(
    "--dtype", type=click.Choice(get_args(_SETTINGS["dtype"].type)), help="By default, the server's."
)
@click.option("--gpu-memory-utilization", type=float, help="By default, the server's.")
@click.option("--kv-cache-tokens", type=int, help="By default, the server's.")
@click.option(
    "--deterministic", is_flag=True, help="Join only a server that has this flag, which it takes anyway."
)
@click.option(
    "--kv-host", help="Where other workers fetch its KV. By default, its address towards the server."
)
@click.option("--kv-port", type=click.IntRange(0, 65535), help="By default, any free one.")
@log_level_option
def worker(join: str, role: Role, cluster_token: str, **options: Any) -> None:
    """Add a worker to a running server.

    It takes every other setting from the server. SIGTERM drains it: its requests end their blocks and
    move to other workers.
    """
    options = given(options)
    Settings(cluster_token=cluster_token, **{name: options[name] for name in options.keys() & _SETTINGS})

    from sangam.cluster.launch import WorkerOptions
    from sangam.cluster.wire import parse_address
    from sangam.cluster.worker import run_worker

    host, port = parse_address(join)
    options["log_level"] = logging.getLogger("sangam").level
    run_worker(WorkerOptions(role=role, host=host, port=port, **options), cluster_token.strip())
