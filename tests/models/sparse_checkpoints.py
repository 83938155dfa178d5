"""The published checkpoints' tensor names and shapes, written as files with real headers and no data."""

import json
import math
import shutil
import struct
from pathlib import Path

CONFIGS = Path(__file__).parents[1] / "data" / "configs"
INDEX = "model.safetensors.index.json"


def llada_tensors():
    shapes = {"wte": [126464, 4096], "ln_f": [4096], "ff_out": [126464, 4096]}
    block = {
        **{name: [4096] for name in ("attn_norm", "ff_norm")},
        **{name: [4096, 4096] for name in ("q_proj", "k_proj", "v_proj", "attn_out")},
        **{name: [12288, 4096] for name in ("ff_proj", "up_proj")},
        "ff_out": [4096, 12288],
    }
    shapes |= {f"blocks.{n}.{name}": shape for n in range(32) for name, shape in block.items()}
    return {f"model.transformer.{name}.weight": shape for name, shape in shapes.items()}


def dream_tensors():
    layer = {
        "self_attn.q_proj.weight": [3584, 3584],
        "self_attn.q_proj.bias": [3584],
        "self_attn.k_proj.weight": [512, 3584],
        "self_attn.k_proj.bias": [512],
        "self_attn.v_proj.weight": [512, 3584],
        "self_attn.v_proj.bias": [512],
        "self_attn.o_proj.weight": [3584, 3584],
        "mlp.gate_proj.weight": [18944, 3584],
        "mlp.up_proj.weight": [18944, 3584],
        "mlp.down_proj.weight": [3584, 18944],
        "input_layernorm.weight": [3584],
        "post_attention_layernorm.weight": [3584],
    }
    return {
        "model.embed_tokens.weight": [152064, 3584],
        **{f"model.layers.{n}.{name}": shape for n in range(28) for name, shape in layer.items()},
        "model.norm.weight": [3584],
        "lm_head.weight": [152064, 3584],
    }


def write_sparse(folder, config, tensors, shards, dtype="BF16"):
    """`dtype` must take two bytes."""
    shutil.copyfile(CONFIGS / config / "config.json", folder / "config.json")
    weight_map = {}
    for shard in range(shards):
        file, header, end = f"model-{shard + 1:05}-of-{shards:05}.safetensors", {}, 0
        for name in list(tensors)[shard::shards]:
            start, end = end, end + 2 * math.prod(tensors[name])
            header[name] = {"dtype": dtype, "shape": tensors[name], "data_offsets": [start, end]}
            weight_map[name] = file
        text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
        text += b" " * (-len(text) % 8)
        with open(folder / file, "wb") as out:
            out.write(struct.pack("<Q", len(text)) + text)
            out.truncate(out.tell() + end)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
