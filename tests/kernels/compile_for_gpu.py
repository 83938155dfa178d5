"""Compiles every kernel of the real models for a GPU that need not be present: `compile_for_gpu.py 86`.

Prints each kernel's shared memory as a line of JSON.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from sangam.core.scheduling.capacity import Capacity
from sangam.engine.runner import Runner
from sangam.kernels.attention.tables import AttentionShape, AttentionWork, PagedKV
from sangam.kernels.experts.tables import ExpertScratch
from sangam.kernels.fp8 import FP8, FP8Matrix
from sangam.kernels.gemma.tables import Branch, NormedCopy
from sangam.kernels.gpu import GPU
from sangam.kernels.lora.tables import CHUNK, AdapterScratch, AdapterStack, AdapterTiles
from sangam.kernels.packed.codes import AT_LOAD, Scheme
from sangam.kernels.packed.matrix import PackedMatrix
from sangam.kernels.rowwise.reference import RMSNorm
from sangam.kernels.sampling import launch as sampling
from sangam.kernels.sampling.launch import choose
from sangam.kernels.sampling.tables import Candidates
from sangam.kernels.triton_backend import TritonKernels
from sangam.models.config import spec_from_config
from sangam.models.quantization.choice import formats_at_load
from sangam.models.transformer import Transformer
from sangam.models.weights import Weights

CPU = torch.device("cpu")


def compile_instead_of_launching(capability, seen):
    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    triton.runtime.driver.set_active(Driver())
    run = triton.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        seen[kernel.hash] = kernel

    triton.JITFunction.run = compile_only


def choose_unlaunched(logits, candidates, mask_id, token_limit, choice, confidence):
    choose(logits, candidates, mask_id, token_limit, choice, confidence)
    choice.zero_()  # no kernel wrote it, and PyTorch goes on to index with it


def two_layers_of(name, capability, deterministic=False):
    config = json.loads((Path(__file__).parents[1] / "data" / "configs" / name / "config.json").read_text())
    spec = spec_from_config(config | {"n_layers": 2, "num_hidden_layers": 2})
    gpu = GPU(capability == 90, 132, deterministic=deterministic)
    kernels = TritonKernels(spec.heads, spec.kv_heads, spec.head_size, torch.bfloat16, gpu, CPU)
    kernels.choose = choose_unlaunched
    return spec, kernels


def trace_a_step(name, capability, quantization=None):
    spec, kernels = two_layers_of(name, capability)
    capacity = Capacity(pages=8, page_size=128, slots=1, token_budget=1, max_length=1024)
    weights = Weights(spec, torch.bfloat16, CPU, formats_at_load(spec, quantization))
    model = Transformer(weights, kernels, capacity.step_rows, 1024)
    pool = torch.empty(2, 2, 9, spec.kv_heads, 128, spec.head_size, dtype=torch.bfloat16)
    runner = Runner(model, [pool], capacity, spec.vocab_size - 100, None, 128)
    runner.branches.warm_up([128], False, runner.example(2))
    runner.launch(runner.example(1024))
    runner.launch(runner.example(2, replace(runner.example(2).new_sequences[0].decoding, min_tokens=1)))
    pages = torch.zeros(1, dtype=torch.int32)
    kernels.copy_pages(pool, pages, pool, pages)


def trace_a_mixture(kernels, experts, rows):
    x, pairs = experts.scorer.new_empty(rows, experts.scorer.shape[1]), rows * experts.gating.per_row
    buffers = x.new_empty(pairs, experts.down.shape[2]), x.new_empty(pairs, x.shape[1])
    kernels.mix_experts(x, x, experts, ExpertScratch.new(experts.gating, rows, CPU), *buffers, x, "add")


def trace_fp8_experts(capability):
    """With block routing, and the tiles for a few rows and for many."""
    spec, kernels = two_layers_of("llada2-mini", capability)
    spec = replace(spec, gating=replace(spec.gating, capacity=48, block=32, groups=1, kept_groups=1))
    experts = Weights(spec, torch.bfloat16, CPU, formats_at_load(spec, "fp8")).layers[-1].mlp.experts
    for rows in (512, 2048):
        trace_a_mixture(kernels, experts, rows)


def trace_the_experts(name, capability):
    """Only the kernels that a dense step lacks, with each shape of tile."""
    spec, kernels = two_layers_of(name, capability)
    layer = Weights(spec, torch.bfloat16, CPU).layers[-1]
    x, index = torch.empty(1, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    for rows in (32, 512, 1024, 8192):
        trace_a_mixture(kernels, layer.mlp.experts, rows)
    kv = PagedKV(x.new_empty(1, 2, 1, spec.kv_heads, 128, spec.head_size), index)
    cos_sin = x.new_empty(1, spec.head_size - spec.unrotated_size)
    qkv, query_scales = x.new_empty(1, spec.qkv_size), x.new_empty(1)
    kernels.rope_and_store(qkv, index, index, cos_sin, kv, 0, layer.qk_norm, query_scales)


def trace_packed_products(capability):
    """Each tile shape with the widest codes, which need the most memory, and each kind of code once."""
    spec, kernels = two_layers_of("llada2-mini", capability)
    x = torch.empty(8192, spec.hidden_size, dtype=torch.bfloat16)
    others = AT_LOAD["int4"], Scheme("fp4", 16, torch.float8_e4m3fn), Scheme("fp8", 128)
    cases = [(AT_LOAD["int8"], rows) for rows in (32, 64, 512)] + [(scheme, 8) for scheme in others]
    for scheme, rows in cases:
        weight = PackedMatrix.new(scheme, (4096, 2048), 2048, CPU)
        kernels.matmul_packed(x[:rows], weight, None, x, "gelu")
        kernels.unpack(weight, x)
    experts = Weights(spec, torch.bfloat16, CPU, formats_at_load(spec, "int8")).layers[-1].mlp.experts
    trace_a_mixture(kernels, experts, len(x))


def trace_large_heads(capability):
    kernels = TritonKernels(16, 8, 256, torch.bfloat16, GPU(capability == 90, 132), CPU)
    for shape in (AttentionShape(16, 8, 256, 1.0, 1024), AttentionShape(16, 2, 512, 1.0)):
        x = torch.empty(1024, shape.heads * shape.head_size, dtype=torch.bfloat16)
        index = torch.zeros(kernels.attention_for(shape).table_size(len(x), 1), dtype=torch.int32)
        kv = PagedKV(x.new_empty(1, 2, 1, shape.kv_heads, 128, shape.head_size), index[None, :16])
        kernels.attention_for(shape).run(x, AttentionWork([], index, index), kv, 0, x)


def trace_in_order(capability):
    """What --deterministic adds that needs the most shared memory: a branch's attention, and a product."""
    spec, kernels = two_layers_of("sdar-8b-chat", capability, deterministic=True)
    x, index = torch.empty(32, spec.query_size, dtype=torch.bfloat16), torch.zeros(4096, dtype=torch.int32)
    kv = PagedKV(x.new_empty(1, 2, 1, spec.kv_heads, 128, spec.head_size), index[None, :16])
    kernels.attention(x, AttentionWork([], index, index, index), kv, 0, x)
    kernels.linear(x.new_empty(8192, 4096), x.new_empty(4096, 4096).T, None, x, x, "store")


def trace_gemma_rows():
    """The row-wise kernels of DiffusionGemma, which are the same on every GPU but for dependent launch."""
    kernels = TritonKernels(16, 2, 512, torch.bfloat16, GPU(True, 132), CPU)
    x, index = torch.empty(1, 2816, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    branch, rounded = Branch(x, x), NormedCopy(x, FP8Matrix(x.to(FP8), torch.empty(1)))
    kernels.add_signal(x, 53.0, x, index, 1e-6)
    kernels.add_attention(x, branch, rounded, NormedCopy(x, x), NormedCopy(x, x), 1e-6)
    kernels.add_mlps(x, branch, branch, x, x, index, rounded, 1e-6)
    kernels.scatter(x, index, x)
    qkv, kv = x.new_empty(1, 18 * 512), PagedKV(x.new_empty(1, 2, 1, 2, 128, 512), index)
    kernels.norm_heads_and_store(qkv, 16, index, index, x[:, :128], kv, 0, RMSNorm(x, 1e-6))


def trace_denoising():
    logits, index = torch.empty(1, 262144, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.int32)
    summary = torch.empty(1, 4)
    candidates = Candidates(index, index, index, index, summary)
    sampling.summarize(sampling.cap_logits(logits, 30.0), candidates, -1, 262144, summary, logits)
    sampling.renoise(index, candidates, index, index, summary, 262144, 256)


def trace_adapters(capability):
    """The layers with the most parts, at a rank of 16 and at the most that one launch takes."""
    spec, kernels = two_layers_of("llada-8b-instruct", capability)
    x, index = torch.empty(64, spec.hidden_size, dtype=torch.bfloat16), torch.zeros(4, dtype=torch.int32)
    out = x.new_empty(64, spec.qkv_size)
    for parts, chunks, edges, gated in ((3, 4, (4096, 8192), None), (2, 1, None, x)):
        a, b = x.new_empty(chunks, parts, CHUNK, x.shape[1]), x.new_empty(chunks, CHUNK, out.shape[1])
        stack, scratch = AdapterStack(a, b, index, chunks, edges), AdapterScratch.new(64, chunks, 1, x)
        kernels.lora_shrink(x, stack, AdapterTiles(index), scratch)
        kernels.lora_expand(scratch, stack, AdapterTiles(index), out, gated)


if __name__ == "__main__":
    kernels = {}
    compile_instead_of_launching(int(sys.argv[1]), kernels)
    torch.mm = torch.addmm = lambda *_, out: out  # the library's products would only take time
    torch.Tensor.addmm_ = lambda out, *_: out
    torch.ops.mkldnn._is_mkldnn_bf16_supported = lambda: True  # or some CPUs would multiply in another way
    if sys.argv[1] == "90":  # elsewhere its kernels are Dream's, with smaller tiles
        trace_a_step("llada-8b-instruct", 90)
    trace_a_step("dream-7b-instruct", int(sys.argv[1]), "fp8" if int(sys.argv[1]) >= 89 else None)
    if int(sys.argv[1]) >= 89:
        trace_fp8_experts(int(sys.argv[1]))
    if sys.argv[1] != "89":  # which has the tiles of 86
        trace_the_experts("llada2-mini", int(sys.argv[1]))
        trace_packed_products(int(sys.argv[1]))
        trace_large_heads(int(sys.argv[1]))
        trace_adapters(int(sys.argv[1]))
        trace_in_order(int(sys.argv[1]))
    if sys.argv[1] == "90":
        trace_gemma_rows()
        trace_denoising()
    for kernel in kernels.values():
        print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared}))
