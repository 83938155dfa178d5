"""Random draws as a hash of (seed, pass, position, token), which other requests and replays cannot change."""

import hashlib
import struct
from typing import TypeVar

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_Bits = TypeVar("_Bits", int, Tensor)


def pass_key(seed: int, pass_number: int) -> tuple[int, int]:
    digest = hashlib.blake2b(struct.pack("<QQ", seed, pass_number), digest_size=8).digest()
    low, high = struct.unpack("<ii", digest)
    return low, high


def mix(bits: _Bits) -> _Bits:
    """MurmurHash3's 32-bit finaliser."""
    bits = bits & _WORD
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & _WORD
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & _WORD
    return bits ^ (bits >> 16)


def uniform_tokens(key_low: int, key_high: int, positions: Tensor, vocab_size: int) -> Tensor:
    """A uniformly random id for each position."""
    return mix(mix(positions.long() + key_high) ^ key_low) % vocab_size


def gumbel(key_low: int, key_high: int, positions: Tensor, vocab_size: int) -> Tensor:
    """[positions, vocab_size] of standard Gumbel noise."""
    column = positions.long()[:, None]
    tokens = torch.arange(vocab_size, device=positions.device)
    bits = mix(mix(tokens + mix(column + key_low)) ^ mix(column ^ key_high))
    # The large draws, which decide rare tokens, come from the end near 0, where float32 is finest.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
