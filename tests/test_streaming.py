"""The streams of `AsyncLLM`."""

import asyncio
from contextlib import aclosing

import pytest
from oracle_requests import ENDLESS, FOLDERS, STORY, request_fields, sample_cases

from sangam import AsyncLLM, RequestError, SamplingParams

MASK = "<|mdm_mask|>"


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def llm(runner):
    llm = AsyncLLM(FOLDERS["tiny-llada"], device="cpu", max_tokens=64)
    runner.run(llm.start())
    yield llm
    runner.run(llm.close())


@pytest.fixture
def run(runner, llm):
    yield runner.run
    assert llm.status()["active"] == llm.status()["pending"] == 0


async def collect(stream):
    return [piece async for piece in stream]


def joined(pieces, name):
    return [item for piece in pieces for item in getattr(piece, name)]


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


def test_streams_side_by_side_each_match_the_reference(run, llm):
    cases = sample_cases("tiny-llada")[-4:]

    async def main():
        params = [SamplingParams(**request_fields(case), max_tokens=1024, ignore_eos=True) for case in cases]
        streams = (llm.stream(case["prompt_ids"], each) for case, each in zip(cases, params, strict=True))
        return await asyncio.gather(*map(collect, streams))

    for case, pieces in zip(cases, run(main()), strict=True):
        assert joined(pieces, "token_ids") == case["canvas_ids"]
        assert joined(pieces, "commit_passes") == case["commit_pass"]
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        assert pieces[-1].forward_passes == case["passes"]


def test_several_choices_interleave_and_each_ends_once(run, llm):
    params = SamplingParams(n=3, temperature=1.5, seed=7, logprobs=1, max_tokens=32)
    pieces = run(collect(llm.stream_chat(STORY, params)))
    replies = run(llm.chat(STORY, params))
    assert len({reply.text for reply in replies}) > 1
    for reply in replies:
        own = [piece for piece in pieces if piece.index == reply.index]
        assert text_of(own) == reply.text
        assert [score.token_id for score in joined(own, "logprobs")] == reply.token_ids
        assert [piece.finish_reason for piece in own if piece.finish_reason] == [reply.finish_reason]


def test_a_character_that_spans_tokens_arrives_whole(run, llm):
    question = [{"role": "user", "content": "Translate cat into Chinese."}]
    params = SamplingParams(gen_length=32, steps=32, diffusing=True)
    pieces = run(collect(llm.stream_chat(question, params)))
    assert "猫" in text_of(pieces)
    assert len(llm.tokenizer.encode("猫")) > 1
    assert not any("\ufffd" in piece.text + piece.draft_text for piece in pieces)


def test_no_part_of_a_stop_string_is_streamed(run, llm):
    params = {"gen_length": 64, "steps": 64}
    [whole] = run(llm.chat(STORY, SamplingParams(**params)))
    stop = whole.text[20:35]
    pieces = run(collect(llm.stream_chat(STORY, SamplingParams(**params, stop=stop))))
    assert (text_of(pieces), pieces[-1].finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_a_draft_shows_masks_and_tokens_that_never_change(run, llm):
    params = {"gen_length": 64, "steps": 64}
    [whole] = run(llm.chat(STORY, SamplingParams(**params)))
    pieces = run(collect(llm.stream_chat(STORY, SamplingParams(**params, diffusing=True))))
    assert text_of(pieces) == whole.text
    assert (pieces[-1].draft, pieces[-1].draft_text) == ([], "")

    final = ahead = 0
    for piece in pieces:
        final += len(piece.token_ids)
        assert piece.draft_text.count(MASK) == piece.draft.count(None)
        for place, score in enumerate(piece.draft[: len(whole.token_ids) - final], final):
            assert (score is not None) == (whole.commit_passes[place] < piece.forward_passes)
            if score is not None:
                assert score.token_id == whole.token_ids[place]
                ahead += 1
    assert ahead


def test_a_reader_that_falls_behind_gets_the_rest_in_one_piece(run, llm):
    async def main():
        async with aclosing(llm.stream_chat(STORY, SamplingParams(steps=64, diffusing=True))) as stream:
            first = await anext(stream)
            while llm.status()["active"]:
                await asyncio.sleep(0.01)
            return [first, *await collect(stream)]

    pieces = run(main())
    assert len(pieces) <= 2
    assert text_of(pieces) == run(llm.chat(STORY, SamplingParams(steps=64)))[0].text


@pytest.mark.parametrize("n", [1, 2])
def test_cancelling_the_reader_cancels_every_choice(run, llm, n):
    async def main():
        reader = asyncio.create_task(collect(llm.stream("Hello", SamplingParams(**ENDLESS, n=n))))
        while llm.status()["active"] < n:
            await asyncio.sleep(0.01)
        reader.cancel()
        await asyncio.wait([reader])
        return llm.status()["active"]

    assert run(main()) == 0


def test_a_bad_request_fails_at_the_first_read(run, llm):
    with pytest.raises(RequestError, match="too long"):
        run(collect(llm.stream([1] * 5000)))
    with pytest.raises(RequestError, match="role"):
        run(collect(llm.stream_chat([{"content": "Hello"}])))
