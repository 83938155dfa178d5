"""A real pretrained model through the whole stack. A causal model is block-causal with blocks of one."""

import pytest
import torch
from huggingface_hub import snapshot_download
from servers import Server, wait_until

transformers = pytest.importorskip("transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "You answer in one short sentence, and you never make things up. " * 3}
QUESTIONS = ["What is the capital of France?", "Write a Python function that adds two numbers."]
CHATS = [[SYSTEM, {"role": "user", "content": question}] for question in QUESTIONS]
MAX_TOKENS = 24


@pytest.fixture(scope="module")
def expected():
    """Each chat's prompt and greedy reply, from transformers."""
    try:
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    pairs = []
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        [ids] = model.generate(**prompt, max_new_tokens=MAX_TOKENS, do_sample=False).tolist()
        length = prompt["input_ids"].shape[1]
        pairs.append((ids[:length], ids[length:]))
    return pairs


@pytest.mark.parametrize("layout", ["1C", "1P1D"])
def test_greedy_tokens_equal_those_of_transformers(expected, layout):
    flags = ("--layout", layout, "--dtype", "float32", "--page-size", 16, "--max-model-len", 512)
    budgets = ("--token-budget", 32, "--prefill-token-budget", 32)
    with Server(MODEL, *flags, *budgets, env={"HF_HUB_OFFLINE": "0"}) as server:
        bodies = [{"messages": chat, "max_tokens": MAX_TOKENS, "return_token_ids": True} for chat in CHATS]
        replies = [server.client.post("/v1/chat/completions", json=body).json() for body in bodies]
        choices = [reply["choices"][0] for reply in replies]
        assert [(choice["prompt_token_ids"], choice["token_ids"]) for choice in choices] == expected
        assert "Paris" in choices[0]["message"]["content"] and choices[0]["finish_reason"] == "stop"
        assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 48]
        wait_until(server.is_idle, "every page to be free")
        wait_until(lambda: all(worker["steps"] > 2 for worker in server.cluster()["workers"]), "work on each")
        assert "WARNING" not in server.log
