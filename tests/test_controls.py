"""Suffixes, infill, grammars, drafts, scores and priorities, with KV moving between real workers."""

import asyncio
import json
from contextlib import aclosing

import pytest
from oracle_requests import FOLDERS, STORY

from sangam import AsyncLLM, RequestError, SamplingParams

OPTIONS = {"device": "cpu", "layout": "1P1D", "max_num_seqs": 1, "max_tokens": 64}


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module", params=FOLDERS)
def llm(request, run):
    llm = AsyncLLM(FOLDERS[request.param], **OPTIONS)
    run(llm.start())
    yield llm
    run(llm.close())


@pytest.fixture(scope="module")
def story(llm, run):
    [reply] = run(llm.chat(STORY, SamplingParams(block_length=8)))
    return reply


async def collect(stream):
    async with aclosing(stream):
        return [piece async for piece in stream]


def test_a_suffix_follows_a_gap_of_exactly_max_tokens(llm, run, story):
    cut = next(cut for cut in range(12, 20) if llm.tokenizer.decode(story.token_ids[cut:]).startswith(" "))
    suffix = llm.tokenizer.decode(story.token_ids[cut:30])
    prompt = story.prompt_token_ids + story.token_ids[: cut - 3]
    [reply] = run(llm.generate(prompt, SamplingParams(max_tokens=3, suffix=suffix)))
    assert reply.token_ids == story.token_ids[cut - 3 : cut]
    assert reply.prompt_tokens == len(prompt) + len(llm.tokenizer.encode(suffix))


def test_an_infill_returns_its_text_with_each_gap_filled(llm, run):
    [reply] = run(
        llm.infill(["Once upon a", 1, ", a cat named", 2, " lived"], SamplingParams(ignore_eos=True))
    )
    first, second = reply.gaps
    assert reply.text == f"Once upon a{first}, a cat named{second} lived"
    assert (reply.completion_tokens, reply.finish_reason) == (3, "stop")


@pytest.mark.parametrize(
    "parts", [[], ["no gap"], ["a", 0], ["a", 1.5], ["a", True], ["a", 10**9], "a"], ids=str
)
def test_a_bad_infill_is_named(llm, run, parts):
    with pytest.raises(RequestError) as error:
        run(llm.infill(parts))
    assert error.value.param == "infill"


def test_a_grammar_is_followed_across_workers_and_blocks(llm, run):
    schema = {"type": "array", "items": {"enum": ["red", 7]}, "minItems": 5, "maxItems": 5}
    wanted = {"type": "json_schema", "json_schema": {"name": "five", "schema": schema}}
    params = SamplingParams(response_format=wanted, block_length=4, temperature=1.0, n=3, seed=1)
    for reply in run(llm.chat(STORY, params)):
        assert reply.finish_reason == "stop"
        assert len(items := json.loads(reply.text)) == 5 and set(items) <= {"red", 7}


def test_a_faulty_grammar_is_refused_and_harms_nothing(llm, run, story):
    with pytest.raises(RequestError, match="`grammar` cannot be enforced"):
        run(llm.chat(STORY, SamplingParams(grammar="start: missing_rule")))
    assert run(llm.chat(STORY, SamplingParams(block_length=8)))[0].token_ids == story.token_ids


def test_drafts_show_what_the_reply_will_hold(llm, run, story):
    pieces = run(collect(llm.stream_chat(STORY, SamplingParams(diffusing=True, block_length=8))))
    assert "".join(piece.text for piece in pieces) == story.text
    assert any(None in piece.draft for piece in pieces) and pieces[-1].draft == []
    final = 0
    for piece in pieces:
        final += len(piece.token_ids)
        for score, token in zip(piece.draft, story.token_ids[final:], strict=False):
            assert score is None or score.token_id == token


def test_every_token_has_its_score(llm, run, story):
    [reply] = run(llm.chat(STORY, SamplingParams(logprobs=2, block_length=8)))
    assert [score.token_id for score in reply.logprobs] == story.token_ids
    assert all(score.top[0] == (score.token_id, score.logprob) for score in reply.logprobs)


def test_a_lower_priority_goes_first(llm, run):
    async def race():
        order = []

        async def ask(priority):
            params = SamplingParams(max_tokens=8, block_length=8, steps=8, ignore_eos=True, priority=priority)
            await llm.generate([1, 2, 3], params)
            order.append(priority)

        await asyncio.gather(*map(ask, (9, 8, 7, 6, 5, 4)))
        return order

    # The first is on the prefill worker before the rest arrive.
    assert run(race()) == [9, 4, 5, 6, 7, 8]


def test_a_huge_max_tokens_gives_no_empty_reply(llm, run):
    [reply] = run(llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=10**6)))
    assert reply.text.startswith("H")


def test_a_stop_token_that_was_asked_for_may_empty_the_reply(llm, run):
    hello, common = [{"role": "user", "content": "Hello"}], {"steps": 8, "confidence": "random", "seed": 0}
    [plain] = run(llm.chat(hello, SamplingParams(cache="none", **common)))
    first, *_, last = plain.token_ids
    for fields in ({"stop_token_ids": [first]}, {"logit_bias": {last: 100}}):
        replies = run(llm.chat(hello, SamplingParams(cache="none", n=2, **common, **fields)))
        assert [reply.text for reply in replies] == ["", ""]


def test_a_suffix_needs_no_prompt(llm, run):
    [reply] = run(llm.generate("", SamplingParams(suffix=" the cat.", max_tokens=3, ignore_eos=True)))
    [infill] = run(llm.infill([3, " the cat."], SamplingParams(ignore_eos=True)))
    assert reply.token_ids == infill.token_ids[:3]


def test_a_suffix_is_no_part_of_the_reply_that_penalties_count(llm, run):
    fields = {"suffix": " the" * 40, "max_tokens": 1, "logit_bias": {llm.tokenizer.encode(" the")[0]: 30}}
    [reply] = run(llm.generate("Mia saw", SamplingParams(frequency_penalty=2, **fields)))
    assert reply.text == " the"
