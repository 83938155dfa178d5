"""Requests for several adapters and the base in one batch, against each adapter merged into the weights."""

from dataclasses import replace

import pytest
from adapters import PEFT, base_of, edited, write_adapter
from engines import DEVICES, Engine
from models.tiny import TINY, write_tiny
from quantized import QUANTIZED, write_reference

from sangam.core.errors import ConfigError
from sangam.core.request.decoding import Decoding
from sangam.engine import graphs

SMALL = {"max_model_len": 128, "max_num_seqs": 8, "token_budget": 512, "kv_cache_tokens": 1024}


def requests_for(spec, adapter, **fields):
    block = spec.causal_block or 8
    for prompt in (list(range(3, 20)), list(range(90, 50, -1))):
        lead = len(prompt) % block if spec.causal_block else 0
        canvas, causal = -(-(lead + 8) // block) * block - lead, bool(spec.causal_block)
        decoding = Decoding(canvas, canvas, block, threshold=0.5, logprobs=0, causal=causal, lead=lead)
        yield prompt, replace(decoding, adapter=adapter, **fields)


def replies(engine, adapters, **fields):
    """For each adapter, the tokens and the scores of its requests. All run together, interleaved."""
    each, first = [requests_for(engine.spec, one, **fields) for one in adapters], len(engine.states)
    states = engine.run(request for group in zip(*each, strict=True) for request in group)
    results = [([], []) for _ in adapters]
    for index, state in enumerate(states):
        tokens, scores = results[index % len(adapters)]
        tokens.extend(state.canvas)
        scores.extend(score.logprob for _, score in sorted(engine.scores[first + index].items()))
    return results


def serving(base, adapters, device="cpu", **options):
    modules = {str(number): folder for number, folder in enumerate(adapters)}
    return Engine(base, device, lora_modules=modules, **SMALL | options)


def assert_as_merged(engine, models):
    """`models` are the base and then the adapters."""
    numbers, expected = range(len(models)), [replies(Engine(one, **SMALL), [0])[0] for one in models]
    for reply, (tokens, scores) in zip(replies(engine, numbers), expected, strict=True):
        assert reply == (tokens, pytest.approx(scores, abs=2e-3))
    assert max(map(len, engine.steps)) == 2 * len(models)
    assert all(scores != pytest.approx(expected[0][1], abs=1e-2) for _, scores in expected[1:])
    # Only without scores does the head replay a graph too.
    assert [tokens for tokens, _ in replies(engine, numbers, logprobs=None)] == [one for one, _ in expected]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [0, 2])
@pytest.mark.parametrize(
    "names", [("llada", "llada-qv"), ("sdar-patterns", "sdar"), ("llada2",), ("tied-head",)], ids="+".join
)
def test_the_adapters_of_peft(names, device, ranks):
    adapters = [PEFT[name] for name in names]
    base = base_of(adapters[0])
    assert_as_merged(serving(base, adapters, device, ranks=ranks), [base, *adapters])


@pytest.mark.parametrize("name", {tiny.architecture: name for name, tiny in reversed(TINY.items())}.values())
def test_every_family(name, tmp_path):
    base = write_tiny(tmp_path, name)
    adapter = write_adapter(tmp_path / "adapter", base, 18)
    assert_as_merged(serving(base, [adapter]), [base, adapter])


def test_ranks_that_share_a_kv_head():
    base = base_of(PEFT["llada2"])
    assert_as_merged(serving(base, [PEFT["llada2"]], ranks=4), [base, PEFT["llada2"]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["auto-round-gptq", "ct-nvfp4", "fp8-block"])
def test_over_a_quantized_checkpoint(name, device, tmp_path):
    plain = write_reference(tmp_path, name)
    adapter = write_adapter(tmp_path / "adapter", plain, 4)
    assert_as_merged(serving(QUANTIZED[name], [adapter], device), [plain, adapter])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{"quantization": "fp8"}, {"dtype": "bfloat16"}], ids=str)
def test_where_inputs_are_rounded(options, device):
    base, adapter, ids = base_of(PEFT["llada"]), PEFT["llada"], range(100)
    engine = serving(base, [adapter], device, **options)
    plain, merged = (Engine(model, **SMALL).logits(ids) for model in (base, adapter))
    rounding = (engine.logits(ids) - plain).norm()
    assert (engine.logits(ids, adapter=1) - merged).norm() < 1.5 * rounding < 0.5 * (merged - plain).norm()


def test_logits_that_are_computed_in_parts(monkeypatch):
    monkeypatch.setattr("sangam.engine.runner.LOGIT_ROWS", 24)
    base = base_of(PEFT["llada"])
    assert_as_merged(serving(base, [PEFT["llada"]]), [base, PEFT["llada"]])


def test_a_graphs_padded_tables_serve_any_mix_of_adapters(monkeypatch):
    """As a replay does, each step reuses the tables that were made for another."""

    class Replayed:
        def __init__(self, work):
            self.replay = work

    monkeypatch.setattr(graphs, "capture", Replayed)
    base, adapters = base_of(PEFT["llada"]), [PEFT["llada"], PEFT["llada-qv"]]
    engine = serving(base, adapters)
    runner = engine.loaded.runner
    runner.slots.kv.pool.zero_()
    trunk, _ = runner._parts[-1]
    runner.slots.add((example := runner.example(2)).new_sequences)
    trunk.capture(256, 8, example)
    assert_as_merged(engine, [base, *adapters])


def test_steps_without_adapters_run_none_of_their_kernels():
    engine = serving(base_of(PEFT["sdar"]), [PEFT["sdar"]])
    engine.loaded.runner.model.kernels.lora_shrink = pytest.fail
    assert replies(engine, [0]) == replies(Engine(base_of(PEFT["sdar"]), **SMALL), [0])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("dora", "use_dora"),
        ("saved", "modules_to_save"),
        ("resized", "modules_to_save"),
        ("kept-tied", "embed_tokens"),
        ("llada2-experts", "experts"),
    ],
)
def test_what_can_only_be_merged_is_refused_by_name(name, cause):
    with pytest.raises(ConfigError, match=f"^--lora-modules.*{cause}.*serve it as MODEL"):
        serving(base_of(PEFT[name]), [PEFT[name]])


def test_a_saved_head_must_be_the_bases(tmp_path):
    key = "base_model.model.lm_head.base_layer.weight"
    adapter = edited(tmp_path, "tied-head", tensors=lambda all: all | {key: all[key] * 1.1})
    with pytest.raises(ConfigError, match=r"has a lm_head\.weight of its own"):
        serving(base_of(adapter), [adapter])
