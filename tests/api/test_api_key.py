"""The check of the API key, around an app that answers everything."""

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from sangam.server.api_key import RequireApiKey

GUARDED = RequireApiKey(PlainTextResponse("in"), "secret")


@pytest.mark.parametrize("root", ["", "/llm"])
def test_only_the_probes_and_the_playground_need_no_key(root):
    client = TestClient(GUARDED, root_path=root)
    for prefix in {"", root}:  # a proxy may or may not take the prefix off
        statuses = [client.get(prefix + path).status_code for path in ("/health", "/live", "/", "/cluster")]
        assert statuses == [200, 200, 200, 401]
    assert client.get("/other/health").status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "secret"}, 200),
        ({"x-api-key": "wrong"}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": "unused", "authorization": "Bearer secret"}, 200),
        ({"x-api-key": "secret", "authorization": "Bearer unused"}, 200),
        ({"authorization": "Basic secret"}, 401),
    ],
)
def test_the_key_may_come_in_either_header(headers, status):
    assert TestClient(GUARDED).get("/v1/models", headers=headers).status_code == status
