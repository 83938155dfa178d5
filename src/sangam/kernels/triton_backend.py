"""The Triton backend: each operation of `Kernels`, replaced by the launcher of its kernel."""

from functools import partial

import torch
from torch import Tensor

from sangam.kernels.attention.launch import TiledAttention, choose_tiling
from sangam.kernels.attention.tables import AttentionShape
from sangam.kernels.backend import Kernels
from sangam.kernels.experts import launch as experts
from sangam.kernels.gemma import launch as gemma
from sangam.kernels.gpu import GPU
from sangam.kernels.lora import launch as lora
from sangam.kernels.matmul import launch as matmul
from sangam.kernels.matmul.epilogue import Epilogue
from sangam.kernels.packed import launch as packed
from sangam.kernels.rowwise import launch as rowwise
from sangam.kernels.sampling import launch as sampling
from sangam.kernels.speculation import launch as speculation


class TritonKernels(Kernels):
    capturable = True

    def __init__(
        self, heads: int, kv_heads: int, head_size: int, dtype: torch.dtype, gpu: GPU, device: torch.device
    ) -> None:
        self._dtype, self._gpu, self._device = dtype, gpu, device
        self.deterministic = gpu.deterministic
        self._attentions: dict[AttentionShape, TiledAttention] = {}
        attention = self.attention_for(AttentionShape(heads, kv_heads, head_size))
        self.embed = rowwise.embed
        self.gather = rowwise.gather
        self.rms_norm = partial(rowwise.rms_norm, gpu)
        self.quantize = partial(rowwise.quantize, gpu)
        self.rope_and_store = partial(rowwise.rope_and_store, gpu)
        self.copy_pages = rowwise.copy_pages
        self.add_signal = partial(gemma.add_signal, gpu)
        self.add_attention = partial(gemma.add_attention, gpu)
        self.add_mlps = partial(gemma.add_mlps, gpu)
        self.norm_heads_and_store = partial(gemma.norm_heads_and_store, gpu)
        self.scatter = gemma.scatter
        self.matmul_gated = partial(matmul.matmul_gated, gpu)
        self.matmul_fp8 = partial(matmul.matmul_fp8, gpu)
        self.matmul_packed = packed.PackedProduct(gpu, device).run
        self.unpack = partial(packed.unpack, gpu)
        self.mix_experts = partial(experts.mix_experts, gpu)
        self.lora_shrink = partial(lora.shrink, gpu)
        self.lora_expand = partial(lora.expand, gpu)
        self.attention_table_size = attention.table_size
        self.fill_attention_table = attention.fill_table
        self.attention = attention.run
        self.floors = sampling.floors
        self.choose = sampling.choose
        self.cap_logits = sampling.cap_logits
        self.summarize = sampling.summarize
        self.renoise = sampling.renoise
        self.commit = sampling.commit
        self.draft = speculation.draft
        self.verify = speculation.verify

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, scratch: Tensor, out: Tensor, epilogue: Epilogue
    ) -> None:
        if self.deterministic:  # cuBLAS splits the depth of some products, by their number of rows
            matmul.matmul_in_order(self._gpu, x, weight, bias, out, epilogue)
        else:
            super().linear(x, weight, bias, scratch, out, epilogue)

    def attention_for(self, shape: AttentionShape) -> TiledAttention:
        if shape not in self._attentions:  # each holds some megabytes for partial results
            tiling = choose_tiling(shape, self._dtype, self._gpu)
            self._attentions[shape] = TiledAttention(shape, tiling, self._gpu, self._device)
        return self._attentions[shape]
