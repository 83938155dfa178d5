import openai
import pytest
from asking import Asker
from servers import Server


@pytest.fixture(scope="session")
def demo():
    with Server() as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture
def client(demo):
    with openai.OpenAI(base_url=f"{demo.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def ask(demo):
    asker = Asker(demo)
    with asker.client:
        yield asker
