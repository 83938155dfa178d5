"""DiffusionGemma in the layouts of its quantized releases, against the weights that those stand for."""

import json

import pytest
import torch
from engines import DEVICES
from models.quantized_tiny import write_quantized
from models.test_gemma import copy_with, first_pass, start

from sangam.kernels.packed.matrix import PackedMatrix

REDHAT = ["lm_head", "re:.*embed.*", "re:.*router", "re:.*vision_tower.*", "re:.*self_conditioning.*"]
NVIDIA = [
    "lm_head",
    "*embed_vision*",
    "*mlp*",
    "*router*",
    "*self_attn*",
    "*self_conditioning*",
    "*vision_tower*",
]
FP8_KV = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}
RELEASES = {
    "fp8-channels": {"ignore": REDHAT},
    "nvfp4": {"ignore": [*REDHAT, "re:.*self_attn"]},
    "modelopt-nvfp4": {"ignore": NVIDIA} | FP8_KV,
}


def unfuse(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        stem, parts = name.rpartition(".")[0], ("gate", "up") if "gate_up" in name else ("down",)
        for expert, fused in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, fused.chunk(len(parts)), strict=True):
                tensors[f"{stem}.{expert}.{part}_proj.weight"] = matrix


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", RELEASES)
def test_a_release_stays_packed_and_gives_the_logits_of_its_twin(tmp_path, caplog, format, device):
    skip = "|".join(pattern.removeprefix("re:").strip(".*") for pattern in RELEASES[format]["ignore"])
    folder = write_quantized(
        plain := copy_with(tmp_path / "plain", unfuse), tmp_path / format, format, skip=skip
    )
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= RELEASES[format]
    (folder / "config.json").write_text(json.dumps(config))
    expected = first_pass(start(plain))
    for ranks in (0, 2):
        engine = start(folder, device, ranks=ranks)
        torch.testing.assert_close(first_pass(engine), expected, atol=2e-3, rtol=0)
        targets = engine.loaded.weights.by_checkpoint_name()
        packed = {name.split(".")[4] for name, one in targets.items() if isinstance(one, PackedMatrix)}
        assert packed == {part for part in ("experts", "mlp", "self_attn") if part not in skip}
    assert "does not know" not in caplog.text
