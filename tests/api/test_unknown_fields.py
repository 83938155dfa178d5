"""--allow-unknown-fields."""

import logging
import re

import pytest
from servers import Server

from sangam.params import SamplingParams
from sangam.protocol.formats import FORMATS
from sangam.validation import foreign

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 4},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 4},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "/v1/messages": {"messages": HELLO, "max_tokens": 4},
    "/v1/fim/completions": {"prompt": "Mia the", "suffix": " lived", "max_tokens": 4},
    "/infill": {"input_prefix": "Mia the", "input_suffix": " lived", "n_predict": 4},
}


def texts_of(response):
    assert response.status_code == 200, response.text
    texts = re.findall(r'"(?:text|content)":"(?:[^"\\]|\\.)*"', response.text)
    assert texts
    return texts


def test_the_flag_ignores_unknown_fields_and_logs_each_name_once(demo):
    unknown = {"mirostat": 2, "line\nFORGED \x1b[2J": 1, "structured_outputs": {"structural_tag": "x"}}
    with Server("--allow-unknown-fields") as lenient:
        for route in FORMATS:
            body = BODIES[route]
            refusal = demo.client.post(route, json=body | unknown)
            assert refusal.status_code == 400 and "mirostat" in refusal.text
            plain = texts_of(demo.client.post(route, json=body))
            for padding in ({}, {"user": "x" * 2**17}):  # a large body is validated in a thread
                assert texts_of(lenient.client.post(route, json=body | unknown | padding)) == plain
            assert lenient.client.post(route, json=body | {"temperature": -1}).status_code == 400
    assert lenient.log.count("'mirostat'") == lenient.log.count("structural_tag") == 1
    assert r"'line\nFORGED \x1b[2J'" in lenient.log
    assert "'user'" not in lenient.log


def test_the_names_that_are_logged_are_few_and_short(caplog, monkeypatch):
    monkeypatch.setattr(foreign, "_logged", set())
    with caplog.at_level(logging.WARNING), foreign.unknown_fields(allowed=True):
        assert SamplingParams(**{f"{n}{'x' * 1000}": 1 for n in range(1000)}).given() == {}
    assert len(caplog.messages) == len(foreign._logged) == foreign.MAX_LOGGED_NAMES
    assert max(map(len, caplog.messages)) < 200
    assert caplog.messages[-1].endswith("no more names will be logged")
    with pytest.raises(TypeError, match="mirostat"):
        SamplingParams(mirostat=2)
