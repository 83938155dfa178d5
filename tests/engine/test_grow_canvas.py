"""`grow_canvas`, and iLLaDA, whose default it is. test_lossy.py has it beside `reuse_prompt`."""

from dataclasses import replace

import pytest
import torch
from engines import DEVICES, Engine, oracle_cases
from models.tiny import SIZES, TIED, backbone_tensors, write_tiny
from oracle_requests import FOLDERS
from safetensors.torch import save_file

from sangam import LLM, RequestError, SamplingParams
from sangam.core.request.decoding import Decoding
from sangam.core.request.policies import POLICIES
from sangam.prepare.decoding import Limits, resolve
from sangam.prepare.defaults import Defaults
from sangam.prepare.methods import ModelMethod

MASK = 483
PLAIN = Limits(max_length=2048, max_default_gen_length=None, stop_ids=(7,))
ILLADA = replace(PLAIN, method=ModelMethod(grows_canvas=True))


def plain_loop(model, ids, blocks, block, each_pass):
    """iLLaDA's: append a block of masks, and fix its most confident positions until none is left."""
    ids = torch.tensor(ids)
    for _ in range(blocks):
        ids = torch.cat((ids, torch.full((block,), MASK)))
        while len(masked := (ids == MASK).nonzero()[:, 0]):
            logits = model(ids[None], attention_mask=torch.zeros(1, 1, len(ids), len(ids))).logits[0, masked]
            confidence, choice = logits.softmax(1)[:, :MASK].max(1)
            best = confidence.topk(each_pass).indices
            ids[masked[best]] = choice[best]
    return ids[-blocks * block :].tolist()


def test_illada_gives_the_tokens_of_a_plain_loop_over_llama_and_runs_to_the_end_of_its_context(tmp_path):
    transformers = pytest.importorskip("transformers")
    folder, tensors, prompt = write_tiny(tmp_path, "illada"), backbone_tensors("illada"), list(range(40, 50))
    tensors["model.embed_tokens.weight"][MASK] /= 4  # or the tied head would predict little else
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | TIED)).requires_grad_(False)
    llama.load_state_dict(tensors)
    expected = plain_loop(llama, prompt, blocks=9, block=32, each_pass=16)
    assert len(set(expected)) > 4

    # The pool holds both requests only while they are short.
    with LLM(str(folder), dtype="float32", max_model_len=320, kv_cache_tokens=544, page_size=16) as llm:
        own = SamplingParams(max_tokens=288, steps=18, cache="none", ignore_eos=True)
        exact, endless = llm.generate([prompt] * 2, [own, SamplingParams(threshold=0, ignore_eos=True)])
        assert exact.token_ids == expected
        assert (len(endless.token_ids), endless.finish_reason) == (288, "length")
        assert len(llm.infill(["The", 2, " cat"])[0].gaps) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", list(FOLDERS))
def test_each_block_is_the_reply_to_all_before_it_with_every_cache(model, device):
    engine, prompt = Engine(model, device, overlap=True, page_size=16), oracle_cases(model)[0]["prompt_ids"]
    whole = [
        Decoding(24, 24, 8, cache, 3, steps=steps, grow_canvas=True, repetition_penalty=1.3)
        for cache in POLICIES
        for steps in (None, 12)
    ]
    grown, ids = engine.run((prompt, one) for one in whole), [prompt] * len(whole)
    single = [
        replace(one, gen_length=8, max_tokens=8, steps=one.steps and 4, grow_canvas=False) for one in whole
    ]
    for _ in range(3):
        ids = [state.prompt + state.canvas for state in engine.run(zip(ids, single, strict=True))]
    assert [prompt + state.canvas for state in grown] == ids


def decoding(limits, server=None, **fields):
    params = Defaults(SamplingParams(**server or {})).apply(fields, None, infill=False, stream=False)
    return resolve(params, 10, limits, suffix=[5] if params.suffix else [])[0]


@pytest.mark.parametrize(
    ("limits", "fields", "grows", "max_tokens"),
    [
        (ILLADA, {}, True, 2016),
        (PLAIN, {"grow_canvas": True, "suffix_window": 4}, True, 2016),
        (ILLADA, {"max_tokens": 1500}, True, 1500),
        (ILLADA, {"gen_length": 64}, True, 64),
        (ILLADA, {"steps": 256}, True, 256),
        (replace(ILLADA, max_default_gen_length=512), {}, True, 512),
        (ILLADA, {"grow_canvas": False}, False, 256),
        (ILLADA, {"grow_canvas": False, "max_tokens": 1500, "gen_length": 1024}, False, 1024),
        (ILLADA, {"suffix": "."}, False, 256),
        (PLAIN, {"suffix": ".", "server": {"grow_canvas": True}}, False, 256),
        (replace(PLAIN, causal_block=2), {"grow_canvas": True}, False, 2038),
    ],
)
def test_when_it_applies_and_how_long_a_reply_may_be(limits, fields, grows, max_tokens):
    one = decoding(limits, **fields)
    assert (one.grow_canvas, one.max_tokens) == (grows, max_tokens)
    assert one.suffix_window is one.fallback_length is None


@pytest.mark.parametrize(("fields", "infill"), [({"suffix": "."}, False), ({}, True)])
def test_a_request_cannot_have_it_with_given_text(fields, infill):
    with pytest.raises(RequestError, match="`grow_canvas` cannot be used with"):
        Defaults(SamplingParams()).apply(fields | {"grow_canvas": True}, None, infill, stream=False)
