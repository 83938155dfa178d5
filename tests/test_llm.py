import asyncio
import subprocess
import sys
from contextlib import aclosing

import numpy as np
import psutil
import pytest
from oracle_requests import ENDLESS, FOLDERS, STORY, request_fields, sample_cases
from servers import PATIENCE_S, environment, is_running

from sangam import LLM, AsyncLLM, ConfigError, RequestError, SamplingParams, UnavailableError

ONE_PASS = SamplingParams(max_tokens=2, block_length=2, steps=1)


@pytest.fixture(scope="module")
def llm():
    with LLM(FOLDERS["tiny-dream"], device="cpu", max_pending=3, max_num_seqs=2, max_tokens=256) as llm:
        yield llm
    with pytest.raises(UnavailableError, match="closed"):
        llm.generate("Hello")


def test_chat_with_params_for_each_matches_the_reference(llm):
    cases = sample_cases("tiny-dream")[-3:]
    params = [SamplingParams(**request_fields(case)) for case in cases]
    replies = llm.chat([case["messages"] for case in cases], params)
    assert [reply.text for reply in replies] == [case["text"] for case in cases]
    assert [reply.prompt_token_ids for reply in replies] == [case["prompt_ids"] for case in cases]


def test_every_form_of_one_prompt(llm):
    [reply] = llm.chat(STORY, ONE_PASS)
    token_ids = reply.prompt_token_ids
    assert (len(reply.token_ids), reply.finish_reason) == (2, "length")
    for prompt in (token_ids, [token_ids], tuple(token_ids), np.array(token_ids), [np.array(token_ids)]):
        assert llm.generate(prompt, ONE_PASS) == [reply]
    assert llm.generate("Hello", ONE_PASS) == llm.generate(["Hello"], ONE_PASS)
    assert llm.generate([]) == llm.chat([]) == []


@pytest.mark.parametrize(
    "options",
    [{}, {"add_generation_prompt": False}, {"tools": [{"type": "function", "function": {"name": "look"}}]}],
)
def test_encode_chat_gives_the_prompt_that_chat_runs(llm, options):
    messages = [{"role": "developer", "content": "Be brief."}, STORY[0] | {"name": "Mia"}]
    [reply] = llm.chat(messages, ONE_PASS, **options)
    assert llm.encode_chat(messages, **options) == reply.prompt_token_ids


def test_more_prompts_than_the_queue_holds(llm):
    prompts = [[token] for token in range(40)]
    replies = llm.generate(prompts, SamplingParams(**ONE_PASS.given(), n=2))
    assert [reply.index for reply in replies] == list(range(80))
    assert [reply.prompt_token_ids for reply in replies[::2]] == prompts


def test_a_bad_call_leaves_it_usable(llm):
    with pytest.raises(RequestError, match="too long"):
        llm.generate([[1], [1] * 2000], SamplingParams(**ENDLESS))
    with pytest.raises(RequestError, match="`params`"):
        llm.generate("Hello", {"max_tokens": 1})
    with pytest.raises(RequestError, match="`messages`"):
        llm.chat("Hello")
    assert len(llm.generate("Hello", ONE_PASS)) == 1


def test_works_inside_a_running_loop_as_in_a_notebook(llm):
    async def cell():
        return llm.generate("Hello", ONE_PASS)

    assert asyncio.run(cell()) == llm.generate("Hello", ONE_PASS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"token_budjet": 1}, "token_budjet"),
        ({"steps": 0}, "--steps"),
        ({"confidence": "entropy"}, "needs --steps"),
        ({"max_default_gen_length": 0}, "--max-default-gen-length"),
        ({"model": "/no/such/folder"}, "not a folder"),
    ],
)
def test_a_wrong_argument_is_named(options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(**options)


def test_async_llm_streams_and_cancels():
    async def until_active(llm, count):
        while llm.status()["active"] + llm.status()["pending"] != count:
            await asyncio.sleep(0.01)

    async def main():
        llm = AsyncLLM(FOLDERS["tiny-llada"], device="cpu", max_tokens=64)
        with pytest.raises(UnavailableError, match="not been started"):
            await llm.generate("Hello")
        async with llm:
            [whole] = await llm.chat(STORY)
            pieces = [piece async for piece in llm.stream_chat(STORY)]
            assert len(pieces) > 1
            assert "".join(piece.text for piece in pieces) == whole.text

            slow = SamplingParams(gen_length=960, steps=960, ignore_eos=True)
            async with aclosing(llm.stream("Hello", slow)) as stream:
                assert (await anext(stream)).finish_reason is None
            assert llm.status()["active"] == 0

            abandoned, orphaned = (
                asyncio.create_task(llm.generate("Hello", SamplingParams(**ENDLESS))) for _ in range(2)
            )
            await until_active(llm, 2)
            abandoned.cancel()
            await until_active(llm, 1)
        with pytest.raises(UnavailableError):
            await orphaned

    asyncio.run(main())


@pytest.mark.parametrize("spawned", [False, True], ids=["while it loads", "while the workers start"])
def test_closing_during_the_start_ends_the_start_and_the_workers(spawned):
    def workers():
        return {child.pid for child in psutil.Process().children() if is_running(child.pid)} - earlier

    async def main():
        llm = AsyncLLM(device="cpu")
        starting = asyncio.create_task(llm.start())
        await asyncio.sleep(0)
        while spawned and not workers():
            await asyncio.sleep(0.01)
        await llm.close()
        assert not workers()
        with pytest.raises(UnavailableError, match="closed"):
            await starting

    earlier = {child.pid for child in psutil.Process().children()}
    asyncio.run(main())
    assert not workers()


def test_a_default_canvas_that_no_request_could_use_is_refused_at_the_start():
    with pytest.raises(ConfigError, match="--gen-length"):
        LLM(device="cpu", max_model_len=64, gen_length=64)


SCRIPT = """
import sys
import psutil
from sangam import LLM

llm = LLM(device="cpu")
assert llm.chat([{"role": "user", "content": "Hello"}])[0].text
assert not {"torch", "fastapi"} & sys.modules.keys()
print(*(child.pid for child in psutil.Process().children()))
"""


def test_a_script_needs_no_main_guard_and_no_close(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=PATIENCE_S)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    workers = [int(pid) for pid in result.stdout.split()]
    assert workers
    assert not any(map(is_running, workers))
