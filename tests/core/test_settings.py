import math
from dataclasses import fields

import numpy
import pytest

from sangam.core.errors import ConfigError
from sangam.core.layout import parse_layout
from sangam.core.settings import Settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((setting.name, [1]) for setting in fields(Settings)),
        ("token_budget", 0),
        ("token_budget", True),
        ("token_budget", 1.5),
        ("token_budget", "automatic"),
        ("token_budget", "512"),
        ("prefill_token_budget", None),
        ("prefill_token_budget", "auto"),
        ("overflow_threshold", math.nan),
        ("gpu_memory_utilization", 92),
        ("page_size", 48),
        ("device", "cuda:-1"),
        ("device", "cpu\n"),
        ("dtype", "int8"),
        ("cluster_port", 65536),
        ("cluster_token", "two words"),
        ("tokens_per_pass", "2"),
        ("dummy_acceptance", 0.5),
        *(("speculation", value) for value in ("on", -1, 32, True, 2.5, None)),
        *(
            ("layout", text)
            for text in ("", "C", "8", "0C", "2X", "1P 1D", "-1C", "1025C", "\uff18C", "1C\n")
        ),
    ],
)
def test_a_bad_setting_gets_one_line_that_names_its_flag(name, value):
    with pytest.raises(ConfigError, match=rf"\A--{name.replace('_', '-')} .*\Z"):
        Settings(**{name: value})


@pytest.mark.parametrize("text", ["0", "3-1", "1-", "a", ""])
def test_tokens_per_pass_must_be_a_count_or_a_range(text):
    with pytest.raises(ConfigError, match="a count or a range"):
        Settings(load_format="dummy", tokens_per_pass=text)


@pytest.mark.parametrize(("text", "commits"), [("2", (2, 2)), (2, (2, 2)), ("1-3", (1, 3))])
def test_tokens_per_pass(text, commits):
    assert Settings(load_format="dummy", tokens_per_pass=text).forced_commits == commits


def test_numpy_integers_become_plain_ones():
    assert type(Settings(token_budget=numpy.int64(64)).token_budget) is int


def test_the_cluster_token_is_never_printed():
    assert "hunter2" not in repr(Settings(cluster_token="hunter2"))


def test_a_layout_lists_a_role_for_each_worker():
    assert parse_layout("2p1D0P1c") == ("prefill", "prefill", "decode", "colocated")
