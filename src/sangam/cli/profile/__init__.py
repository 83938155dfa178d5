"""`sangam profile`."""

import os
import statistics
from pathlib import Path
from typing import Any

import click

from sangam.cli.options import given, settings_options
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings

_SETTINGS = (
    *("revision", "load_format", "attention", "device", "dtype", "quantization", "max_model_len"),
    *("max_num_seqs", "gpu_memory_utilization", "kv_cache_tokens", "page_size", "enforce_eager"),
    "deterministic",
)
_POOR_FIT = 0.2


@settings_options(_SETTINGS)
@click.command()
@click.argument("model", default="demo")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default="profile.json",
    show_default=True,
    help="The profile to write. Other models in it are kept.",
)
@click.option("--name", help="What --model will call it. By default from MODEL, such as llada-8b.")
@click.option(
    "--seconds",
    type=float,
    default=30.0,
    show_default=True,
    help="How long to time steps for, after loading.",
)
@click.option(
    "--link-speed",
    type=float,
    default=200.0,
    show_default=True,
    help="GB/s between two workers, which is not measured. The default assumes NVLink.",
)
@click.option("--refit", is_flag=True, help="Load no model: fit --output again to the samples in it.")
def profile(
    model: str, output: Path, name: str | None, seconds: float, link_speed: float, refit: bool, **options: Any
) -> None:
    """Time MODEL's steps on this device, for simulate and plan.

    It writes a cost model, which their --profile reads.
    """
    from msgspec.structs import replace

    from sangam.sim import profiles
    from sangam.sim.fit import fit_step_cost, relative_errors

    if not 0 < seconds <= 3600:
        raise ConfigError(f"--seconds must be above 0 and at most 3600, not {seconds:g}")
    link = profiles.link_bytes_per_s(link_speed)
    settings = Settings(model=model, **given(options))
    has_models = refit or (output.is_file() and output.stat().st_size)
    models = profiles.read_profile(output).models if has_models else {}
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ConfigError(f"cannot write the profile {str(output)!r}: no such folder, or no permission")

    if refit:
        fitted = {
            key: replace(each, step=fit_step_cost(each.samples, each.step.graph_rows))
            for key, each in models.items()
            if each.samples
        }
        if not fitted:
            raise ConfigError(f"the profile {str(output)!r} holds no samples to fit")
    else:
        from sangam.bench.progress import to_stderr
        from sangam.cluster.process import shorten_spinning

        to_stderr(f"loading {model!r}")
        shorten_spinning()
        from sangam.cli.profile.profiler import measure

        measured = measure(settings, seconds, link, to_stderr)
        fitted = {name or profiles.short_name(os.path.abspath(model)): measured}
    profiles.write_profile(profiles.Profile(profiles.FORMAT_VERSION, models | fitted), output)
    for key, each in fitted.items():
        error = statistics.median(map(abs, relative_errors(each.step, each.samples)))
        click.echo(f"{key!r}: {len(each.samples):,} steps, fitted with a median error of {error:.1%}")
        if error > _POOR_FIT:
            click.echo("That fit is poor. Profile again on an idle device, or with more --seconds.")
    click.echo(f"Wrote {output}")
