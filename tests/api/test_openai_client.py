"""The official client against a real server."""

import openai
import pytest
from oracle_requests import STORY

WITH_IDS = {"return_token_ids": True}


def story(client, **fields):
    return client.chat.completions.create(model="demo", messages=STORY, **{"max_tokens": 128} | fields)


def test_a_stream_joins_to_the_whole_reply(client):
    whole = story(client, extra_body=WITH_IDS)
    *chunks, last = story(client, stream=True, stream_options={"include_usage": True}, extra_body=WITH_IDS)
    [choice], pieces = whole.choices, [chunk.choices[0] for chunk in chunks]

    assert "Mia" in choice.message.content
    assert "".join(piece.delta.content for piece in pieces) == choice.message.content
    assert [token for piece in pieces for token in piece.token_ids] == choice.token_ids
    assert [number for piece in pieces for number in piece.commit_passes] == choice.commit_passes
    assert pieces[0].prompt_token_ids == choice.prompt_token_ids
    assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]
    assert last.choices == []
    assert last.usage.model_dump(exclude={"timings"}) == whole.usage.model_dump(exclude={"timings"})
    assert whole.usage.completion_tokens == len(choice.token_ids)
    assert whole.usage.total_tokens == len(choice.token_ids) + len(choice.prompt_token_ids)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for response in (whole, last):
        type(response).model_validate(response.to_dict())  # the client itself checks no types


def test_max_tokens_cuts_to_the_token(client):
    short = story(client, max_tokens=None, max_completion_tokens=5)
    assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (5, "length")


def test_a_stop_string_ends_the_reply(client):
    full = story(client).choices[0].message.content
    stop = full[20:27]  # spans tokens
    [choice] = story(client, stop=["never said", stop]).choices
    streamed = "".join(chunk.choices[0].delta.content for chunk in story(client, stop=stop, stream=True))
    assert choice.message.content == streamed == full[: full.index(stop)]
    assert choice.finish_reason == "stop"


def test_choices_differ_and_a_seed_repeats_them(client):
    fields = {"n": 4, "temperature": 10, "seed": -7, "max_tokens": 16}
    texts = [choice.message.content for choice in story(client, **fields).choices]
    streamed = [""] * 4
    for chunk in story(client, **fields, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == texts
    assert len(set(texts)) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client frowns on /v1/completions
def test_completions_take_text_ids_and_lists(client, demo):
    token_ids = demo.client.post("/tokenize", json={"messages": STORY}).json()["tokens"]
    text = demo.client.post("/detokenize", json={"tokens": token_ids}).json()["prompt"]
    assert demo.client.post("/tokenize", json={"prompt": text}).json() == {
        "tokens": token_ids,
        "count": len(token_ids),
        "max_model_len": 1024,
    }
    expected = story(client, max_tokens=16).choices[0].message.content

    def complete(prompt, **fields):
        return client.completions.create(model="demo", prompt=prompt, max_tokens=16, **fields)

    assert complete(text).choices[0].text == complete(token_ids).choices[0].text == expected
    assert "".join(chunk.choices[0].text for chunk in complete(text, stream=True)) == expected
    several = complete([[5], token_ids], n=2, extra_body=WITH_IDS)
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3]
    assert [choice.prompt_token_ids for choice in several.choices] == [[5], [5], token_ids, token_ids]
    assert several.usage.prompt_tokens == len(token_ids) + 1


def test_harmless_fields_change_nothing(client):
    harmless = {
        "user": "x",
        "metadata": {"a": "b"},
        "top_p": 0.5,
        "frequency_penalty": 0.0,
        "logprobs": False,
    }
    noisy = story(client, max_tokens=8, **harmless, extra_body={"top_k": 40, "tools": [], "unheard_of": None})
    assert noisy.choices == story(client, max_tokens=8).choices


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len, model.vocab_size) == ("demo", 1024, 512)
    assert client.models.retrieve("demo") == model
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="owner/other", messages=STORY)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_tokenizer_info_is_off_unless_asked_for_since_it_changes_what_lm_eval_does(demo):
    assert demo.client.get("/tokenizer_info").status_code == 404
