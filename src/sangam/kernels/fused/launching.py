"""Lets a kernel start while the one before it is still ending, on GPUs that can (Hopper and later)."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Every program must call this before it touches anything that another kernel of the step does."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
