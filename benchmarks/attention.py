"""One layer's attention in microseconds, beside cuDNN, FlashInfer's recorded figures or an H100's limits."""

import argparse
import itertools
import statistics

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.shapes import BYTES_PER_S, FLOPS_PER_S, SHAPES
from sangam.engine.startup import open_device
from sangam.kernels.attention.tables import AttentionShape, AttentionWork, PagedKV, Span
from sangam.kernels.select import select_kernels

PAGE_SIZE = 128
LAYERS = 32  # taken in turn, so that the L2 cache cannot hold them
FLASHINFER_ON_H100 = {"llada": {1: 24, 8: 91, 32: 340}, "dream": {1: 15, 8: 52, 32: 103}}
# Steps of (requests, rows, keys, causal block).
CANVASES = [(batch, 256, 1279, 0) for batch in (1, 2, 4, 8, 32)]
LONG = [(1, 2048, 2048, 1), (1, 8192, 32_000, 1), (1, 256, 32_000, 0)]
STEPS = {
    "DiffusionGemma, sliding": (AttentionShape(16, 8, 256, 1.0, 1024), CANVASES + LONG),
    "DiffusionGemma, full": (AttentionShape(16, 2, 512, 1.0), CANVASES + LONG),
    "SDAR-8B and Nemotron-8B": (
        AttentionShape(32, 8, 128),
        [*LONG, (1, 8192, 262_144, 1), (1, 32, 32_000, 1), (1, 32, 262_144, 1), (64, 4, 1024, 4)],
    ),
}


def microseconds(run_layer, layers=LAYERS, replays=9):
    run_layer(0)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for layer in range(layers):
        run_layer(layer)
    graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    graph.replay()
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(1000 * a.elapsed_time(b) / layers for a, b in itertools.pairwise(marks))


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def attention_for(shape, device):
    return select_kernels(*shape[:3], torch.bfloat16, device).attention_for(shape)


def problem(attention, batch, rows, keys, block, layers):
    """The arguments of `attention.run`, with pages in random order. A `block` of None gives no row limits."""
    heads, kv_heads, head_size, *_ = attention.shape
    pages = batch * -(-keys // PAGE_SIZE)
    table = functional.pad(
        torch.randperm(pages, device="cuda").int().view(batch, -1), (0, 2048 - pages // batch)
    )
    kv = PagedKV(randn(layers, 2, pages, kv_heads, PAGE_SIZE, head_size), table)
    spans = [Span(slot * rows, rows, slot, keys, block or 0) for slot in range(batch)]
    tiles = np.zeros(attention.table_size(batch * rows, batch), np.int32)
    attention.fill_table(spans, batch * rows, tiles)
    limits = None if block is None else limits_of(rows, keys, block).repeat(batch).int().cuda()
    queries = randn(batch * rows, (heads + 2 * kv_heads) * head_size)[:, : heads * head_size]
    return queries, AttentionWork(spans, torch.from_numpy(tiles).cuda(), limits), kv, randn(*queries.shape)


def limits_of(rows, keys, block):
    return (torch.arange(keys - rows, keys) // block + 1) * block if block else torch.full([rows], keys)


def ours(attention, batch, rows, keys, block=None):
    layers = 2 if keys > 10_000 else LAYERS if batch == 1 else LAYERS // 4
    queries, work, kv, out = problem(attention, batch, rows, keys, block, layers)
    return microseconds(lambda layer: attention.run(queries, work, kv, layer, out), layers)


def least_microseconds(shape, batch, rows, keys, block):
    """The longer of the products over the keys that each row sees, and one read of the KV."""
    limits = limits_of(rows, keys, block)
    firsts = (limits - Span(0, rows, 0, keys, block).reach(shape.window)).clamp(min=0)
    flops = 4 * int((limits - firsts).sum()) * shape.heads * shape.head_size
    kv_bytes = 4 * (keys - int(firsts[0])) * shape.kv_heads * shape.head_size
    return 1e6 * batch * max(flops / FLOPS_PER_S, kv_bytes / BYTES_PER_S)


def cudnn(spec, length):
    query = randn(1, spec.heads, length, spec.head_size)
    kv = randn(LAYERS, 2, 1, spec.kv_heads, length, spec.head_size)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return microseconds(
            lambda layer: functional.scaled_dot_product_attention(query, *kv[layer], enable_gqa=True)
        )


def beside_peers(device):
    for name, shape in SHAPES.items():
        spec = shape.spec
        attention = attention_for(AttentionShape(spec.heads, spec.kv_heads, spec.head_size), device)
        print(f"{name} on {torch.cuda.get_device_name()}")
        for length in (1824, 3338):
            # In turns, since the card's clock falls as it warms.
            turns = [(ours(attention, 1, length, length), cudnn(spec, length)) for _ in range(3)]
            own, peer = map(statistics.median, zip(*turns, strict=True))
            print(f"  prefill of {length}: {own:.0f}, cuDNN {peer:.0f}")
        for batch, recorded in FLASHINFER_ON_H100[name].items():
            print(f"  decode, batch {batch}: {ours(attention, batch, 32, 1824):.1f}, FlashInfer {recorded}")


def beside_limits(device):
    for name, (shape, steps) in STEPS.items():
        attention = attention_for(shape, device)
        print(f"{name} on {torch.cuda.get_device_name()}")
        for batch, rows, keys, block in steps:
            own, least = (
                ours(attention, batch, rows, keys, block),
                least_microseconds(shape, batch, rows, keys, block),
            )
            step = f"{batch} x {rows} {'causal ' if block else ''}rows over {keys} keys"
            print(f"  {step}: {own:.1f}, limit {least:.1f} ({least / own:.0%})", flush=True)


def main():
    tables = {"peers": beside_peers, "limits": beside_limits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", nargs="+", choices=tables, default=list(tables))
    names, device = parser.parse_args().beside, open_device("cuda")
    for name in names:
        tables[name](device)


if __name__ == "__main__":
    main()
