"""The specifications of a card, from the table of common ones or from a file."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from sangam.core.errors import ConfigError
from sangam.sim.files import read_versioned

FORMAT_VERSION = 1

_Amount = Annotated[float, msgspec.Meta(ge=0.001, le=1e6)]


class Card(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The maker's peak rates. Those of arithmetic are for the tensor cores, without sparsity."""

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=80)]
    memory_mib: Annotated[int, msgspec.Meta(ge=1024, le=2**30)]  # as nvidia-smi shows it
    memory_gb_per_s: _Amount
    bf16_tflops: _Amount
    link_gb_per_s: _Amount  # to another card, in one direction
    fp8_tflops: _Amount | None = None  # None if it has no such arithmetic
    version: int = FORMAT_VERSION


CARDS = {
    "h100": Card("H100 SXM", 81559, 3350, 989, 450, 1979),
    "h200": Card("H200 SXM", 143771, 4800, 989, 450, 1979),
    "a100": Card("A100 SXM 80GB", 81920, 2039, 312, 300),
    "a100-40gb": Card("A100 SXM 40GB", 40960, 1555, 312, 300),
    "l40s": Card("L40S", 46068, 864, 362, 32, 733),
    "l4": Card("L4", 23034, 300, 121, 32, 242),
    "a10": Card("A10", 23028, 600, 125, 32),
    "rtx4090": Card("RTX 4090", 24564, 1008, 165, 32, 330),
}


def load_card(name: str) -> Card:
    """One of `CARDS`, or else a file."""
    if card := CARDS.get(name.lower()):
        return card
    if not os.path.lexists(path := os.path.expanduser(name)):
        raise ConfigError(f"--hardware {name!r} is not {', '.join(CARDS)} or a file")
    return read_versioned(Path(path), Card, "hardware file", FORMAT_VERSION)
