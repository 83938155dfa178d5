"""A 0.6B shape on the CPU: a decode and a prefill, beside their bare products and beside llama.cpp.

The limit of a pass is the time of its layers' products and of the head's on 16 rows, with weights prepacked
for oneDNN. It is timed between the passes, so that a busy machine slows both alike. A CPU without
products in bfloat16 has no limit for it, and shows float32's.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.shapes import CONFIGS
from sangam.cluster.process import shorten_spinning
from sangam.core.request.decoding import Decoding
from sangam.core.settings import Settings
from sangam.kernels.blocked.allocate import has_onednn, new_blocked
from sangam.models.checkpoint import open_checkpoint
from sangam.models.weights import checkpoint_shapes

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from engines import Engine

FOLDER = CONFIGS / "qwen3-0.6b-mdlm"
PROMPT, CANVAS, BLOCK, HEAD_ROWS, BLOCKS, BOUND = 32, 256, 32, 16, 2, 1.6
MOST_MEMORY = 1.5  # times the weights, for all that loading and a reply add to the process
# The dtype, the quantization, and whether oneDNN is on.
RUNS = {
    "float32": ("float32", None, True),
    "bfloat16": ("bfloat16", None, True),
    "int8": ("auto", "int8", True),
    "int8-float32": ("float32", "int8", True),
    "int4": ("auto", "int4", True),
    "plain": ("float32", None, False),
    "deterministic": ("float32", None, True),
}
BOUNDED = "float32", "bfloat16", "plain"
PARTS = (*RUNS, "llama.cpp")
GGUF_TYPES = "BF16", "Q8_0", "Q4_0"


def seconds(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def bare_products(spec, dtype):
    """A function that runs the products for so many rows."""
    hidden, mkldnn = spec.hidden_size, torch.ops.mkldnn
    layer = (
        (spec.qkv_size, hidden),
        (hidden, spec.query_size),
        (2 * spec.mlp_size, hidden),
        (hidden, spec.mlp_size),
    )
    shapes = *layer * spec.layers, (spec.vocab_size, hidden)
    *weights, head = (mkldnn._reorder_linear_weight(torch.ones(one, dtype=dtype), BLOCK) for one in shapes)

    def run(rows):
        inputs = {width: torch.ones(rows, width, dtype=dtype) for _, width in layer}
        for weight in weights:
            mkldnn._linear_pointwise(inputs[weight.shape[1]], weight, None, "none", [], "")
        mkldnn._linear_pointwise(inputs[hidden][:HEAD_ROWS], head, None, "none", [], "")

    return run


def can_prepack(dtype):
    """float32 has a limit even where its layout is unknown to Sangam."""
    return has_onednn() if dtype == torch.float32 else new_blocked((1024, 1024), dtype) is not None


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_passes(part):
    """Prints a line, and returns the tokens a second and whether the bounds were kept."""
    dtype, quantization, torch.backends.mkldnn.enabled = RUNS[part]
    before = peak_bytes()
    options = {"dtype": dtype, "quantization": quantization, "deterministic": part == "deterministic"}
    engine = Engine(FOLDER, load_format="dummy", tokens_per_pass=2, **options)
    prompt, weights, launch = list(range(PROMPT)), engine.loaded.weights, engine.launch
    engine.run([(prompt, Decoding(CANVAS, 2))])
    memory = peak_bytes() - before
    prepacked = [one for one in (weights.like.dtype, torch.float32) if can_prepack(one)]
    products = bare_products(engine.spec, prepacked[0]) if prepacked and part in BOUNDED else None
    times, limits = ({BLOCK: [], PROMPT + CANVAS: []} for _ in range(2))

    def timed_launch(step, after_kv):
        [pass_], began = step.passes.values(), time.perf_counter()
        result = launch(step, after_kv)
        times[len(pass_.rows)].append(time.perf_counter() - began)
        if products:
            limits[len(pass_.rows)].append(seconds(products, len(pass_.rows)))
        return result

    engine.launch = timed_launch
    engine.run([(prompt, Decoding(CANVAS, BLOCKS * BLOCK))])
    line, kept = f"{part:15}", memory < MOST_MEMORY * weights.nbytes
    for name, rows in ("decode", BLOCK), ("prefill", PROMPT + CANVAS):
        line += f"{name} {1000 * median(times[rows]):4.0f} ms"
        if products:
            ratio = median(own / limit for own, limit in zip(times[rows], limits[rows], strict=True))
            if prepacked[0] == weights.like.dtype:
                line += f", {ratio:.2f} times its limit of {1000 * median(limits[rows]):.0f} (bound {BOUND})"
                kept &= ratio <= BOUND
            else:
                line += f", {ratio:.2f} times float32's limit"
        line += "; "
    rate = BLOCK / (mean(times[PROMPT + CANVAS]) + (BLOCK / 2 - 1) * mean(times[BLOCK]))
    print(
        f"{line}{rate:.1f} tokens/s; the peak memory grew by {memory / 2**30:.2f} GiB, for "
        f"{weights.nbytes / 2**30:.2f} of weights (bound {MOST_MEMORY} times)",
        flush=True,
    )
    return rate, kept


def write_gguf(path, spec):
    """The same shape as a causal Qwen3 in BF16, with random weights and no tokenizer."""
    import gguf

    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(spec.layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(spec.mlp_size)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_size)
    writer.add_value_length(spec.head_size)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_vocab_size(spec.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, spec.layers)
    for name, shape in checkpoint_shapes(spec).items():
        own_name = names.get_name(name, try_suffixes=[".weight"])
        if len(shape) == 1:
            writer.add_tensor(own_name, torch.ones(shape).numpy())
        else:
            values = torch.empty(shape).normal_(0, 0.02).bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(own_name, values, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp():
    """Its passes do less than ours: attention is causal, and only the last row gets logits."""
    if not (shutil.which("llama-bench") and shutil.which("llama-quantize")):
        print("llama.cpp: skipped, since llama-bench and llama-quantize are not on PATH")
        return

    def run(*command):
        return subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout

    def milliseconds(model, rows, cached):
        options = "-p", rows, "-d", cached, "-n", 0, "-r", 2, "-t", torch.get_num_threads(), "-ngl", 0
        [result] = json.loads(run("llama-bench", "-m", model, *options, "-o", "json"))
        return min(result["samples_ns"]) / 1e6

    with tempfile.TemporaryDirectory() as folder:
        first, *others = models = [Path(folder) / kind for kind in GGUF_TYPES]
        write_gguf(first, open_checkpoint(Settings(model=str(FOLDER), load_format="dummy"), warn=False).spec)
        for model in others:
            run("llama-quantize", first, model, model.name)
        for model in models:
            decode, prefill = milliseconds(model, BLOCK, CANVAS), milliseconds(model, PROMPT + CANVAS, 0)
            print(f"llama.cpp {model.name:5}decode {decode:4.0f} ms; prefill {prefill:4.0f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    print(
        f"Decodes of {BLOCK} rows and prefills of {PROMPT + CANVAS}, on {torch.get_num_threads()} threads",
        flush=True,
    )
    shorten_spinning()  # as in a worker, for the processes below
    rates, kept = {}, True
    for part in parser.parse_args().parts:
        if part not in RUNS:
            time_llama_cpp()
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # for the peak memory
            rates[part], within_bounds = process.submit(time_passes, part).result()
        kept &= within_bounds
    for unquantized in "float32", "bfloat16":
        if unquantized in rates and "int8" in rates:
            print(
                f"int8 is {rates['int8'] / rates[unquantized]:.2f} times as fast as {unquantized} (bound 1)"
            )
            kept &= rates["int8"] > rates[unquantized]
    sys.exit(not kept)


if __name__ == "__main__":
    main()
