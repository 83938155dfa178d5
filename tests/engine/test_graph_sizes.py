"""Which steps get CUDA graphs, and the token budget of a mixture."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

from sangam.core.scheduling.sizing import GIB, MemoryBudget
from sangam.core.settings import Settings
from sangam.models.config import spec_from_config
from sangam.models.sizes import graph_sizes, with_mixture_budget
from sangam.models.workspace import activation_bytes

CONFIGS = Path(__file__).parents[1] / "data" / "configs"


def spec_of(name):
    return spec_from_config(json.loads((CONFIGS / name / "config.json").read_text()))


def test_light_layers_have_graphs_for_larger_steps():
    dense, mixture = (graph_sizes(spec_of(name), 20480) for name in ("llada-8b-instruct", "llada2-mini"))
    assert (dense[0], dense[-1]) == (8, 2048)
    assert 8192 + 1024 < mixture[-1] <= 12288
    assert graph_sizes(spec_of("llada2-mini"), 100) == (8, 16, 32, 64, 96)


@pytest.mark.parametrize(
    ("name", "given", "gib", "expected"),
    [
        ("llada2-mini", None, 40, 16384),
        ("llada2-mini", None, 4, None),
        ("llada2-mini", 1024, 40, 1024),
        ("llada2-mini", "auto", 40, "auto"),
        ("llada-moe-7b-a1b", None, 40, None),
        ("sdar-8b-chat", None, 40, None),
    ],
)
def test_many_small_experts_get_longer_steps_where_memory_allows(name, given, gib, expected):
    memory = MemoryBudget("cuda:0", gib * GIB)
    step_bytes = partial(activation_bytes, spec_of(name), dtype=torch.bfloat16)
    settings = with_mixture_budget(Settings(token_budget=given), spec_of(name), step_bytes, memory)
    assert settings.token_budget == expected
