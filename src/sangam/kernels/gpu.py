"""The properties of a GPU that decide which kernels and tile shapes are used."""

from dataclasses import dataclass

import triton

_TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])


@dataclass(frozen=True)
class GPU:
    hopper: bool  # has TMA, WGMMA, dependent launch and 227 KiB of shared memory
    processors: int
    interpreted: bool = False  # by Triton, on the CPU, which has no dependent launch and no Gluon
    # Tensor cores add up a product's depth in order, whatever the tile's shape. So for --deterministic a
    # launcher may still choose tiles by the step's size, but it may not split a sum among programs.
    deterministic: bool = False

    @property
    def native_hopper(self) -> bool:
        return self.hopper and not self.interpreted

    @property
    def has_gluon(self) -> bool:
        """Gluon is experimental and changes between versions; our kernels are known to compile on these."""
        return (3, 6) <= _TRITON_VERSION <= (3, 9) and not self.interpreted
