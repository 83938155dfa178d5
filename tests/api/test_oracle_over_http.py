from concurrent.futures import ThreadPoolExecutor

import pytest
from oracle_requests import FOLDERS, request_fields, sample_cases
from servers import Server


@pytest.fixture(scope="module", params=FOLDERS)
def model_and_server(request, demo):
    if request.param == "tiny-llada":
        yield request.param, demo
    else:
        with Server(FOLDERS[request.param]) as server:
            yield request.param, server


def post_all(server, path, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(
            pool.map(lambda body: server.client.post(path, json=body).raise_for_status().json(), bodies)
        )


def test_concurrent_cases_match_token_for_token_and_pass_for_pass(model_and_server):
    model, server = model_and_server
    cases = sample_cases(model)
    common = {"ignore_eos": True, "return_token_ids": True}
    bodies = [request_fields(case) | common | {"prompt": case["prompt_ids"]} for case in cases]
    for case, response in zip(cases, post_all(server, "/v1/completions", bodies), strict=True):
        [choice] = response["choices"]
        assert choice["token_ids"] == case["canvas_ids"], case["id"]
        assert choice["commit_passes"] == case["commit_pass"], case["id"]
        assert response["usage"]["forward_passes"] == case["passes"], case["id"]


def test_chats_stop_early_with_the_text_of_the_reference(model_and_server):
    model, server = model_and_server
    cases = sample_cases(model)
    bodies = [
        request_fields(case) | {"messages": case["messages"], "return_token_ids": True} for case in cases
    ]
    for case, response in zip(cases, post_all(server, "/v1/chat/completions", bodies), strict=True):
        [choice] = response["choices"]
        stopped = case["stop_index"] is not None
        assert choice["prompt_token_ids"] == case["prompt_ids"], case["id"]
        assert choice["message"]["content"] == case["text"], case["id"]
        assert choice["finish_reason"] == ("stop" if stopped else "length"), case["id"]
        assert choice["token_ids"] == case["canvas_ids"][: case["stop_index"] + 1 if stopped else None]
