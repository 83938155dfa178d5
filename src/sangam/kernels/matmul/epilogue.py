"""What becomes of a matrix product. Needs no torch."""

from typing import Literal, TypeGuard

Activation = Literal["silu", "gelu"]  # of a gated MLP; GELU is its tanh approximation
# A product is stored in `out`, added to `out`, or stored as `activation(gate) * up`, at half its width.
Epilogue = Literal["store", "add"] | Activation


def is_gated(epilogue: Epilogue) -> TypeGuard[Activation]:
    return epilogue in ("silu", "gelu")
