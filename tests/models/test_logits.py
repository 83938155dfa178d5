"""Every family's logits against its backbone in transformers, given the same attention mask."""

import pytest
import torch
from engines import DEVICES, Engine
from models.tiny import SIZES, TINY, backbone_tensors, write_tiny

transformers = pytest.importorskip("transformers")

IDS = torch.randint(480, (75,), generator=torch.Generator().manual_seed(0))
BLOCKS = {
    "qwen3-bd3lm": 32,
    "qwen2-bd3lm": 32,
    "sdar": 4,
    "fast-dllm": 32,
    "llama": 1,
    "qwen2": 1,
    "qwen3": 1,
}


def backbone_logits(name):
    tiny, tensors = TINY[name], backbone_tensors(name)
    config = transformers.AutoConfig.for_model(tiny.backbone, **SIZES | tiny.options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.load_state_dict({"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors)
    block = torch.arange(len(IDS)) // BLOCKS.get(name, len(IDS))
    mask = torch.where(block[:, None] >= block, 0, -torch.inf)
    with torch.no_grad():
        return model(IDS[None], attention_mask=mask[None, None]).logits[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TINY)
def test_logits_equal_the_backbones(tmp_path, name, device):
    engine = Engine(write_tiny(tmp_path, name), device, max_model_len=128, token_budget=128, max_num_seqs=2)
    torch.testing.assert_close(engine.logits(IDS.tolist()), backbone_logits(name), atol=1e-3, rtol=0)
