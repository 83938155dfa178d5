"""`sangam simulate`."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from sangam.bench.settings import LoadSettings, SweepSettings
from sangam.cli.load import OUTPUT_OPTIONS, options_of, run_and_report, take
from sangam.cli.options import add_options, flags_named, given, settings_options
from sangam.core.settings import Settings
from sangam.params import SamplingParams
from sangam.sim.hardware import CARDS

if TYPE_CHECKING:
    from sangam.sim.setup import Setup

_MODEL = (
    *("revision", "attention", "dtype", "quantization"),
    *("tensor_parallel_size", "gpu_memory_utilization", "speculation"),
)
# The request fields that change a pass's rows. --tokens-per-pass stands for all that decide its commits.
_REQUEST = (
    *("block_length", "cache", "refresh_interval", "suffix_window", "reuse_prompt", "grow_canvas"),
    *("mode", "editing_threshold", "max_post_steps", "cfg_scale"),
)
# Taken only so that `Setup` can say why they are refused.
_REFUSED = flags_named(("lora_modules", "sampler_file", "enforce_eager", "deterministic"))
for _option in _REFUSED:
    _option.hidden = True
PROFILE_OPTIONS = (
    click.Option(
        ["--model"],
        metavar="MODEL",
        help="A hub id, a folder, demo, llada-8b (the default), dream-7b, or a name in --profile.",
    ),
    click.Option(
        ["--hardware"],
        metavar=f"{'|'.join(CARDS)}|FILE",
        help="The card, h100 by default. Step times are estimated, unless the h100 profile has them.",
    ),
    click.Option(
        ["--profile"],
        metavar="h100|paper|FILE",
        help="Measured times instead: Sangam on an H100, the paper's engine, or a file from sangam profile.",
    ),
    click.Option(
        ["--tokens-per-pass"],
        metavar="N|LOW-HIGH|MEAN",
        help="Exactly 2, a draw from 1-3, or a mean such as 2.7 around which requests and blocks vary. "
        "By default the profile's, or else 1-3, and 16 for DiffusionGemma.",
    ),
    click.Option(
        ["--dummy-acceptance"],
        type=float,
        metavar="P",
        help="Speculate: a forward with guesses gains one pass with this probability. By default, never.",
    ),
    click.Option(["--load-format"], type=click.Choice(["dummy"]), hidden=True),  # as serve needs it for those
    click.Option(
        ["--link-speed"], type=float, help="GB/s between two GPUs. By default the profile's or the card's."
    ),
    click.Option(
        ["--max-model-len"],
        type=int,
        help="Most tokens of prompt plus canvas. By default as in serve, but 8192 for a profile with full "
        "attention.",
    ),
    *flags_named((*_MODEL, *_REQUEST)),
    *_REFUSED,
)
jobs_option = click.option(
    "--jobs", type=int, help="Processes to use. By default one for each core, up to 8."
)
LIMITS = ("max_num_seqs", "max_pending", "kv_cache_tokens", "page_size")
SCHEDULING = ("token_budget", "prefill_token_budget", "overflow_threshold", "routing", "ordering")


def take_setup(flags: dict[str, Any]) -> "Setup":
    """From the flags of `PROFILE_OPTIONS`, and those that are also flags of `serve`."""
    from sangam.sim.setup import Setup

    names = "profile", "model", "tokens_per_pass", "link_speed", "hardware"
    choice = {name: flags.pop(name) for name in names}
    flags["load_format"] = None if flags["dummy_acceptance"] is None else "dummy"
    params = SamplingParams(**given({name: flags[name] for name in _REQUEST}))
    return Setup.choose(take(flags, Settings), params=params, **choice)


@settings_options((*SCHEDULING, *LIMITS))
@add_options(*options_of(LoadSettings), *options_of(SweepSettings), *OUTPUT_OPTIONS)
@click.command(params=[*PROFILE_OPTIONS])
@click.option("--layout", help="Workers by role, as in 8C, 5P3D or 5P3C, or auto. By default 1C.")
@click.option("--gpus", type=int, help="This many GPUs, without --layout or with auto.")
def simulate(**flags: Any) -> None:
    """Predict what bench would report, with no GPU."""
    from sangam.bench.load import Load
    from sangam.sim.simulation import simulate

    settings = take(flags, LoadSettings)
    run_and_report(lambda: partial(simulate, take_setup(flags), Load(settings)), settings, flags)
