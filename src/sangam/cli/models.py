"""`sangam models`: the families that can be served, and how far each has been checked."""

import json
import textwrap
from typing import Any

import click

from sangam.models.families import FAMILIES, UNSUPPORTED
from sangam.models.family import Family

_LIMITS = (
    "A model that is too large for one GPU needs --tensor-parallel-size or --quantization. "
    "Weights must be safetensors. Fine-tunes and quantized copies of these architectures load too."
)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def models(as_json: bool) -> None:
    """List the supported model families."""
    families = [
        _describe(family) for family in {family.name: family for family in FAMILIES.values()}.values()
    ]
    if as_json:
        click.echo(
            json.dumps({"families": families, "unsupported": UNSUPPORTED, "limits": _LIMITS}, indent=2)
        )
        return
    for family in families:
        click.echo(f"{click.style(family['name'], bold=True)} ({', '.join(family['architectures'])})")
        click.echo(f"  Attention  {family['attention']}")
        click.echo(f"  Checked    {family['checked']}")
        click.echo("  Models     " + "\n             ".join(family["models"]) + "\n")
    click.secho("Not supported", bold=True)
    for cause in UNSUPPORTED.values():
        click.echo(f"  {cause}")
    click.echo("\n" + textwrap.fill(_LIMITS, 79, break_on_hyphens=False))


def _describe(family: Family) -> dict[str, Any]:
    by_name = [f"{_attention(block)} ({word})" for word, block in family.block_by_name.items()]
    attention = " or ".join(by_name) or _attention(family.facts.get("causal_block"))
    if block := family.facts.get("block_length"):
        attention += f", and full within an open block of {block}"
    return {
        "name": family.name,
        "architectures": [name for name, other in FAMILIES.items() if other is family],
        "attention": attention,
        "checked": family.checked,
        "models": family.models,
    }


def _attention(block: float | None) -> str:
    return "full" if block is None else "causal" if block == 1 else f"block-causal, blocks of {block}"
