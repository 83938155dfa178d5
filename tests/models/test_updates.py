"""After an update, a rank's weights are to the bit those that loading would give, in the same memory."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from adapters import PEFT, base_of
from models.tiny import write_tiny
from quantized import QUANTIZED
from retrained import DATA, LLADA, retrain, tensors_of

from sangam.cluster.weights.handler import RpcHandler
from sangam.cluster.weights.messages import FromFolder, Write
from sangam.cluster.weights.sharing import SharedTensors
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.kernels.blocked.matrix import BlockedInt8Matrix, BlockedMatrix
from sangam.models.checkpoint import open_checkpoint
from sangam.models.lora.merging import open_reader
from sangam.models.quantization.choice import choose_formats
from sangam.models.updates import open_update, stamp_of
from sangam.models.weights import Weights

CPU = torch.device("cpu")
GOLDEN = DATA / "golden"


class Held:
    """One rank's weights, loaded as a worker loads them."""

    def __init__(self, folder, quantization=None, rank=0, ranks=1, dtype=torch.float32):
        settings = Settings(model=str(folder), quantization=quantization)
        checkpoint = open_checkpoint(settings, warn=False)
        self.spec, reader = checkpoint.spec, open_reader(checkpoint)
        formats = choose_formats(self.spec, reader, settings, dtype, CPU)
        self.weights = Weights(self.spec, dtype, CPU, formats, rank, ranks)
        self.weights.load(checkpoint.folder, lambda _: None, reader)
        self.targets = self.weights.by_checkpoint_name()  # views, which see only what is written in place
        self.rpc_handler = RpcHandler(SimpleNamespace(weights=self.weights, regions=None), self.spec, rank)

    def update(self, source):
        """Returns the error, if there is one."""
        if isinstance(source, dict):
            shared = SharedTensors(source)
            error = self.rpc_handler.do(shared.message).error or self.rpc_handler.do(Write()).error
            shared.close()
            return error
        rpc = FromFolder(str(source), stamp_of(open_update(source, self.spec)))
        return self.rpc_handler.do(rpc).error or self.rpc_handler.do(Write()).error

    def contents(self):
        return {name: [as_bytes(one) for one in parts_of(target)] for name, target in self.targets.items()}


def parts_of(target):
    if isinstance(target, BlockedInt8Matrix):
        return [target.read(), *(one[target.rows] for one in (target.held_scales, target.negated_sums))]
    if isinstance(target, BlockedMatrix):
        return [target.read()]
    if dataclasses.is_dataclass(target):
        return [one for one in vars(target).values() if isinstance(one, torch.Tensor)]
    return [target] if isinstance(target, torch.Tensor) else list(target)


def as_bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (LLADA, {}),
        (LLADA, {"dtype": torch.bfloat16}),
        *((LLADA, {"quantization": kind}) for kind in ("int8", "int4", "fp8")),
        (LLADA, {"quantization": "int4", "rank": 1, "ranks": 2}),
        (GOLDEN / "llada2", {"rank": 1, "ranks": 2}),
        (GOLDEN / "sdar-moe", {"quantization": "int8"}),
        (GOLDEN / "qwen3-mdlm", {}),
        (GOLDEN / "diffusion-gemma", {}),
    ],
)
def test_an_update_gives_what_loading_would(tmp_path, source, options, as_tensors):
    held = Held(source, **options)
    new = retrain(source, tmp_path, change=lambda tensors: tie_again(tensors, held.spec))
    before, expected = held.contents(), Held(new, **options).contents()
    assert held.update(tensors_of(new) if as_tensors else new) is None
    assert held.contents() == expected != before


def tie_again(tensors, spec):
    if spec.tied_embeddings:
        tensors.pop("lm_head.weight", None)


@pytest.mark.parametrize("name", ["gptq-int4-actorder", "awq-moe", "ct-fp8-block", "ct-mixed-head"])
def test_a_quantized_checkpoint_takes_one_quantized_alike(tmp_path, name):
    held, new = Held(QUANTIZED[name]), retrain(QUANTIZED[name], tmp_path)
    before = held.contents()
    assert held.update(new) is None
    assert held.contents() == Held(new).contents() != before


def test_a_quantized_checkpoint_refuses_another_scheme_and_plain_tensors():
    held = Held(QUANTIZED["gptq-int4"])
    before, name = held.contents(), next(name for name in held.targets if "q_proj.weight" in name)
    assert "quantized in the same way" in held.update(QUANTIZED["gptq-int8-channel"])
    assert "quantized in the same way" in held.update({name: torch.ones(held.targets[name].shape)})
    assert held.contents() == before


@pytest.mark.parametrize("name", ["llada", "dora", "sdar", "llada2-experts"])
def test_an_adapter_is_merged_into_its_base_and_not_into_the_last_update(name):
    held = Held(base_of(PEFT[name]))
    before = held.contents()
    assert held.update(PEFT[name]) is None and held.update(PEFT[name]) is None
    assert held.contents() == Held(PEFT[name]).contents() != before
    assert held.update(base_of(PEFT[name])) is None
    assert held.contents() == before


def test_a_tied_head_may_come_under_both_names_but_must_be_one_tensor():
    held = Held(base_of(PEFT["tied-head"]))
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    table, before = torch.randn(held.targets[embedding].shape), held.contents()
    assert "their values differ" in held.update({embedding: table, head: table + 1})
    assert held.contents() == before
    assert held.update({f"_orig_mod.module.{embedding}": table, head: table}) is None
    assert held.contents() == before | {embedding: [as_bytes(table)]}
    with pytest.raises(ConfigError, match="the server ties the LM head"):
        held.update(PEFT["tied-head"])


def test_experts_may_come_stacked():
    held, tensors = Held(GOLDEN / "sdar-moe"), tensors_of(GOLDEN / "sdar-moe")
    names = [f"model.layers.1.mlp.experts.{n}.down_proj.weight" for n in range(held.spec.gating.experts)]
    before, stack = held.contents(), torch.stack([tensors[name].float() for name in names]) * 2
    assert held.update({"model.layers.1.mlp.experts.down_proj": stack}) is None
    assert held.contents() == before | {name: [as_bytes(one)] for name, one in zip(names, stack, strict=True)}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda name, one: {name: one * torch.nan}, "NaN"),
        (lambda name, one: {name: one.float() * 1e30}, "overflow float16"),
        (lambda name, one: {name: one[1:]}, "has the shape"),
        (lambda name, one: {f"{name}.lora_A": one}, "no tensor named"),
    ],
)
def test_a_bad_last_tensor_changes_nothing(tmp_path, spoil, words):
    held, tensors = Held(LLADA, dtype=torch.float16), tensors_of(retrain(LLADA, tmp_path))
    before = held.contents()
    last = tensors.popitem()
    assert words in held.update(tensors | spoil(*last))
    assert held.contents() == before


def test_a_folder_that_is_written_during_the_update_is_noticed(tmp_path):
    held, new = Held(LLADA), retrain(LLADA, tmp_path)
    assert held.rpc_handler.do(FromFolder(str(new), stamp_of(open_update(new, held.spec)))).error is None
    retrain(LLADA, tmp_path, seed=1)
    assert "are not as they were" in held.rpc_handler.do(Write()).error


def test_a_folder_needs_only_its_weights(tmp_path):
    old, new = (write_tiny(tmp_path / str(seed), "sdar", seed) for seed in (0, 1))
    held, expected = Held(old), Held(new).contents()
    for file in new.glob("*.json"):
        file.unlink()
    assert held.update(new) is None
    assert held.contents() == expected
