"""How far the lossy options move the output. Runs on the CPU, in float32.

Replies come from the two tiny trained checkpoints. FP8's logit error is also measured on real pretrained
weights, which it downloads; they are a causal model's, so they run with a causal mask.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from torch.nn import functional

from sangam.core.request.decoding import Decoding
from sangam.core.scheduling.capacity import Capacity
from sangam.engine.runner import Runner
from sangam.kernels.backend import Kernels
from sangam.models.config import spec_from_config
from sangam.models.quantization.choice import formats_at_load
from sangam.models.transformer import Transformer
from sangam.models.weights import Weights

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from engines import Engine, all_logits, oracle_cases

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANVAS, TEXT_TOKENS = 256, 1024
STOP_IDS = {"tiny-llada": (499, 493), "tiny-dream": (482, 480)}
OPTIONS = {
    "no cache (for scale)": {"cache": "none"},
    "bfloat16 (for scale)": {"dtype": "bfloat16"},
    "fp8": {"quantization": "fp8"},
    "suffix_window 128": {"suffix_window": 128},
    "suffix_window 32": {"suffix_window": 32},
    "reuse_prompt": {"reuse_prompt": True},
    "fp8, window 128, reuse": {"quantization": "fp8", "suffix_window": 128, "reuse_prompt": True},
}


def replies(model, prompts, dtype="float32", quantization=None, **fields):
    decoding = Decoding(CANVAS, CANVAS, stop_ids=STOP_IDS[model], **fields)
    states = Engine(model, dtype=dtype, quantization=quantization).run(
        (prompt, decoding) for prompt in prompts
    )
    return [state.canvas[: state.settled] for state in states]


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for index, token in enumerate(first, 1):
        above, row = row, [index]
        for column, other in enumerate(second):
            row.append(min(above[column] + (token != other), above[column + 1] + 1, row[-1] + 1))
    return row[-1]


def drift(model):
    prompts = [list(prompt) for prompt in sorted({tuple(case["prompt_ids"]) for case in oracle_cases(model)})]
    baseline = replies(model, prompts)
    print(f"{model}: {len(prompts)} prompts, {sum(map(len, baseline))} tokens, against the dual cache")
    for label, options in OPTIONS.items():
        edits = list(map(edit_distance, baseline, replies(model, prompts, **options)))
        share = 100 * sum(edits) / sum(map(len, baseline))
        print(
            f"  {label:24}{edits.count(0):3} replies the same, {share:4.1f} edits in 100 tokens", flush=True
        )


def causal_attention(queries, work, kv, layer, out):
    key, value = kv.pool[layer, :, :1]
    query = queries.view(1, len(queries), -1, key.shape[-1]).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    out.copy_(mixed[0].transpose(0, 1).flatten(1))


def pretrained_logit_error():
    folder = Path(snapshot_download(PRETRAINED, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text()) | {
        "architectures": ["DreamModel"],
        "mask_token_id": 0,
    }
    spec = replace(spec_from_config(config), qkv_bias=False)  # otherwise it has Dream's tensor names
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:TEXT_TOKENS]

    def logits(dtype, quantization=None, **changes):
        formats = replace(formats_at_load(spec, quantization), **changes)
        weights = Weights(spec, dtype, torch.device("cpu"), formats)
        weights.load(folder, lambda _: None)
        capacity = Capacity(1, len(ids), 1, 1, len(ids))
        pool = torch.zeros(spec.layers, 2, 1, spec.kv_heads, len(ids), spec.head_size, dtype=dtype)
        kernels = Kernels()
        kernels.attention = causal_attention
        model = Transformer(weights, kernels, len(ids), len(ids))
        return all_logits(Runner(model, [pool], capacity, spec.vocab_size, grammars=None), ids)

    exact = logits(torch.float32)
    print(f"{PRETRAINED} on {len(ids)} tokens of the licence, against float32")
    for label, other in (
        ("float32", exact),
        ("bfloat16", logits(torch.bfloat16)),
        ("fp8", logits(torch.bfloat16, "fp8")),
        ("int8", logits(torch.float32, "int8")),
        ("int8, rounded inputs", logits(torch.float32, "int8", blocked=True, int8_terms=1)),
    ):
        divergence = functional.kl_div(
            other.log_softmax(-1), exact.log_softmax(-1), log_target=True, reduction="batchmean"
        )
        error = (other - exact).norm() / exact.norm()
        print(
            f"  {label:21}logit error {100 * error:.1f}%, KL {divergence:.4f}, "
            f"same best token {100 * (other.argmax(-1) == exact.argmax(-1)).float().mean():.1f}%, "
            f"perplexity {functional.cross_entropy(other[:-1], torch.tensor(ids[1:])).exp():.2f}"
        )


if __name__ == "__main__":
    for name in STOP_IDS:
        drift(name)
    pretrained_logit_error()
