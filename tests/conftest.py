import atexit
import gc
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

# The tests' models are tiny, and threads that spin for each other crawl when tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

# Without a GPU, Triton's interpreter runs the kernels on the CPU. It must be chosen before they are imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    if find_spec("triton"):
        from triton.runtime.interpreter import interpreter_builder

        # It would work out whether each integer operation overflows, and then drop the answer.
        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Each of these keeps a process busy for long. Started last, it would leave the other cores idle.
SLOW_FILES = [
    "cluster/test_faults.py",
    "kernels/test_compilation.py",
    "engine/test_oracle.py",
    "cluster/test_tensor_parallel.py",
    "models/test_golden.py",
    "cluster/test_layouts.py",
    "cluster/test_ray.py",
    "kernels/test_fused.py",
    "cluster/test_two_hosts.py",
    "api/test_lifecycle.py",
    "cluster/test_kept_kv.py",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make lives to the end, so searching it for garbage only costs time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
