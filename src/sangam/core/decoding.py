"""How one request is decoded, with every default filled in."""

from dataclasses import dataclass
from typing import Literal

Cache = Literal["dual", "prefix", "none"]
Schedule = Literal["even", "time"]
Confidence = Literal["probability", "entropy"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Decoding:
    """Checked at the door, and trusted from there on.

    The rule is `steps` if that is set, else `factor` if that is set, else `threshold`.
    """

    gen_length: int  # a multiple of block_length
    max_tokens: int  # 1 to gen_length
    block_length: int = 32
    cache: Cache = "dual"
    suffix_window: int | None = None
    reuse_prompt: bool = False
    threshold: float = 0.9
    steps: int | None = None  # for the whole canvas; every block gets at least one
    schedule: Schedule = "even"
    factor: float | None = None
    confidence: Confidence = "probability"  # entropy needs steps
    temperature: float = 0.0
    seed: int = 0  # 0 to 2**64 - 1
    stop_ids: tuple[int, ...] = ()  # empty to ignore the end token
