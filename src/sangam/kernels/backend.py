"""The reference backend: every operation in plain PyTorch, which is also the CPU path."""

from collections.abc import Callable

import torch
from torch import Tensor

from sangam.kernels.attention import reference as attention
from sangam.kernels.attention.tables import AttentionShape, AttentionWork, PagedKV
from sangam.kernels.experts import reference as experts
from sangam.kernels.gemma import reference as gemma
from sangam.kernels.lora import reference as lora
from sangam.kernels.lora.tables import AdapterScratch, AdapterStack, AdapterTiles
from sangam.kernels.matmul import reference as matmul
from sangam.kernels.matmul.epilogue import Epilogue, is_gated
from sangam.kernels.packed import reference as packed
from sangam.kernels.rowwise import reference as rowwise
from sangam.kernels.sampling import reference as sampling
from sangam.kernels.speculation import reference as speculation


class Kernels:
    """The operations that a step calls. Each writes to `out`, so that a step's memory is fixed in advance."""

    capturable = False  # whether a CUDA graph can replay them
    deterministic = False  # whether a row's results have the same bits whatever else is in its step
    term_dtype: torch.dtype | None = None  # of what DiffusionGemma's ranks sum, if not the model's

    def __init__(self) -> None:
        self.embed = rowwise.embed
        self.gather = rowwise.gather
        self.rms_norm = rowwise.rms_norm
        self.quantize = rowwise.quantize
        self.rope_and_store = rowwise.rope_and_store
        self.copy_pages = rowwise.copy_pages
        self.add_signal = gemma.add_signal
        self.add_attention = gemma.add_attention
        self.add_mlps = gemma.add_mlps
        self.norm_heads_and_store = gemma.norm_heads_and_store
        self.scatter = gemma.scatter
        self.matmul_gated = matmul.matmul_gated
        self.matmul_fp8 = matmul.matmul_fp8
        self.matmul_packed = packed.matmul_packed
        self.unpack = packed.unpack
        self.mix_experts = experts.mix_experts
        self.lora_shrink: Callable[[Tensor, AdapterStack, AdapterTiles, AdapterScratch], None] = lora.shrink
        self.lora_expand: Callable[..., None] = lora.expand
        self.attention_table_size = attention.attention_table_size
        self.fill_attention_table = attention.fill_attention_table
        self.attention: Callable[[Tensor, AttentionWork, PagedKV, int, Tensor], None] = attention.attention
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
        """`x @ weight.T + bias`, by the fastest means. A gated product may use the flat buffer `scratch`."""
        if matmul.is_faster_widened(x):
            matmul.matmul_widened(x, weight, bias, out, epilogue)
        elif is_gated(epilogue):
            product = scratch.as_strided((len(x), len(weight)), (len(weight), 1))
            self.matmul_gated(x, weight, product, out, epilogue)
        elif epilogue == "add":
            out.addmm_(x, weight.T)
        elif bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)

    def attention_for(self, shape: AttentionShape) -> attention.PlainAttention:
        """The attention of one kind of layer, for a model that has several. Call it before any capture."""
        return attention.PlainAttention(shape)
