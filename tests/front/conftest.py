import pytest
from servers import Server


@pytest.fixture(scope="session")
def server():
    """Its context is short enough for a few turns to fill it."""
    sizes = ("--max-model-len", 256, "--page-size", 16)
    with Server("--api-key", "clé", "--enable-tokenizer-info-endpoint", *sizes) as server:
        server.key = "clé"
        server.client.headers = {"Authorization": f"Bearer {server.key}".encode()}
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def answer(server):
    """The reply to a conversation, given as the texts of its turns."""

    def answer(*turns, **fields):
        messages = [
            {"role": "assistant" if place % 2 else "user", "content": text}
            for place, text in enumerate(turns)
        ]
        response = server.client.post("/v1/chat/completions", json={"messages": messages, **fields})
        return response.raise_for_status().json()

    return answer
