"""How long one heavy request keeps the front process from everyone else: the longest wait for /health.

Start a server, then run `python -m benchmarks.stalls http://127.0.0.1:8000`.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

TARGET_S = 0.25
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
WORDS = "lorem ipsum dolor 猫 1234 " * 40_000
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
WIDE = {"properties": {f"key{n}": {"type": "string", "maxLength": 9 + n} for n in range(1200)}}
MAPS = {
    "$defs": {"names": {"enum": [f"n{n}" for n in range(3000)]}},
    "properties": {f"k{n}": {"propertyNames": {"$ref": "#/$defs/names"}} for n in range(600)},
}
ARGUMENTS = {
    "type": "object",
    "properties": {f"key{n}": {"type": "string", "description": "lorem ipsum " * 9} for n in range(5)},
}
TOOLS = [{"type": "function", "function": {"name": f"tool{n}", "parameters": ARGUMENTS}} for n in range(512)]
SCORED = {"prompt": "Hello", "max_tokens": 128, "threshold": 0, "ignore_eos": True, "logprobs": 20}
SCORED_CHAT = HELLO | {name: SCORED[name] for name in ("max_tokens", "threshold", "ignore_eos")}

REQUESTS = {
    "a short chat": (CHAT, HELLO),
    "the first grammar": (CHAT, HELLO | {"response_format": {"type": "json_object"}}),
    "a million characters to tokenize": ("/tokenize", {"prompt": WORDS}),
    "the same as a chat": (
        CHAT,
        {"messages": [{"role": "user", "content": WORDS}], "truncate_prompt_tokens": 9, "max_tokens": 1},
    ),
    "16,384 messages": ("/tokenize", {"messages": HELLO["messages"] * 16384}),
    "60,000 text parts": (
        "/tokenize",
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 60_000}]},
    ),
    "500,000 ids to detokenize": ("/detokenize", {"tokens": [100] * 500_000}),
    "1,024 prompts that do not fit": (
        COMPLETIONS,
        {"prompt": [WORDS[:2000]] * 1023 + [WORDS[:20_000]], "gen_length": 9999},
    ),
    "a schema of 1,200 keys": (CHAT, HELLO | {"guided_json": WIDE}),
    "a schema that multiplies": (CHAT, HELLO | {"guided_json": MAPS}),
    "a schema over the limit": (CHAT, HELLO | {"guided_json": {"enum": [0.1234] * 400_000}}),
    "512 tools": (CHAT, HELLO | {"tools": TOOLS, "truncate_prompt_tokens": 9}),
    "4,096 choices": (CHAT, HELLO | {"guided_choice": [f"choice {n}" for n in range(4096)]}),
    "a regex that explodes": (CHAT, HELLO | {"guided_regex": "(a|b)*a(a|b){2000}"}),
    "a GBNF of 1,000 rules": (
        CHAT,
        HELLO
        | {
            "guided_grammar": "root ::= r0\n"
            + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(1000))
            + 'r1000 ::= "b"'
        },
    ),
    "128 completions with 20 logprobs": (COMPLETIONS, SCORED | {"n": 128}),
    "128 chats with 20 logprobs": (CHAT, SCORED_CHAT | {"n": 128, "logprobs": True, "top_logprobs": 20}),
}


def measure(client: httpx.Client, path: str, body: object) -> tuple[int, float, float]:
    """The request's status and time, and the longest wait beside it."""
    content, longest = json.dumps(body).encode(), 0.0
    with ThreadPoolExecutor(1) as pool:
        heavy = pool.submit(client.post, path, content=content)
        while not heavy.done():
            began = time.perf_counter()
            client.get("/health").raise_for_status()
            longest = max(longest, time.perf_counter() - began)
            time.sleep(0.005)
    return heavy.result().status_code, heavy.result().elapsed.total_seconds(), longest


def main(url: str) -> None:
    print(f"{'request':36} status  took (s)  longest stall (s), target {TARGET_S}")
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        for name, (path, body) in REQUESTS.items():
            status, took, stall = measure(client, path, body)
            print(
                f"{name:36} {status:6} {took:9.2f} {stall:9.3f}{'  MISSED' * (stall > TARGET_S)}", flush=True
            )


if __name__ == "__main__":
    main(sys.argv[1])
