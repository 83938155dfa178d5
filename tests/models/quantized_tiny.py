"""Rewrites a tiny checkpoint in a published quantized format, with random codes and no code of Sangam's."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

GROUP = 16
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_NOT_A_PROJECTION = re.compile(r"embed|wte|lm_head|transformer\.ff_out|mlp\.gate\.")


def _packed(nibbles, order=range(8)):
    return (nibbles.unflatten(1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(2).int()


def _integers(outputs, inputs, groups):
    codes, zeros = torch.randint(16, (outputs, inputs)), torch.randint(6, 10, (outputs, inputs // GROUP))
    scales = ((torch.rand(zeros.shape) + 0.5) * inputs**-0.5 / 4).half()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales.float()[:, groups]


def _gptq(outputs, inputs):
    groups = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs)) // GROUP
    codes, zeros, scales, weight = _integers(outputs, inputs, groups)
    parts = {"qweight": _packed(codes).T, "qzeros": _packed(zeros.T - 1), "scales": scales.T}
    return parts | {"g_idx": groups.int()}, weight


def _awq(outputs, inputs):
    codes, zeros, scales, weight = _integers(outputs, inputs, torch.arange(inputs) // GROUP)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _packed(codes.T, order), "qzeros": _packed(zeros.T, order), "scales": scales.T}, weight


def _int4(outputs, inputs):
    codes, zeros, scales, weight = _integers(outputs, inputs, torch.arange(inputs) // GROUP)
    parts = {"weight_packed": _packed(codes), "weight_zero_point": _packed(zeros.T).T, "weight_scale": scales}
    return parts | {"weight_shape": torch.tensor([outputs, inputs])}, weight


def _nvfp4(outputs, inputs):
    codes, divisor = torch.randint(16, (outputs, inputs)), (torch.rand(1) + 2) * inputs**0.5
    scales = (torch.rand(outputs, inputs // 16) + 0.5).to(torch.float8_e4m3fn)
    parts = {"weight_packed": (codes[:, ::2] | codes[:, 1::2] << 4).byte(), "weight_scale": scales}
    parts |= {"weight_global_scale": divisor, "input_global_scale": torch.ones(1)}
    return parts, _E2M1[codes] * scales.float().repeat_interleave(16, 1) / divisor


def _fp8_blocks(outputs, inputs):
    codes = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-outputs // 128), -(-inputs // 128)) + 0.5) * inputs**-0.5
    each = scales[torch.arange(outputs) // 128][:, torch.arange(inputs) // 128]
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


def _fp8_channels(outputs, inputs):
    codes = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
    scales = ((torch.rand(outputs, 1) + 0.5) * inputs**-0.5).bfloat16()
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def _modelopt_nvfp4(outputs, inputs):
    parts, weight = _nvfp4(outputs, inputs)
    scales = {"weight_scale": parts["weight_scale"], "weight_scale_2": 1 / parts["weight_global_scale"][0]}
    return scales | {"weight": parts["weight_packed"], "input_scale": torch.tensor(0.1)}, weight


def _modelopt_fp8(outputs, inputs):
    codes, scale = torch.randn(outputs, inputs).to(torch.float8_e4m3fn), (torch.rand(()) + 0.5) * inputs**-0.5
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def _compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": GROUP} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


FORMATS = {
    "gptq": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": True}),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
    "int4": (_int4, _compressed("pack-quantized", type="int", strategy="group", symmetric=False)),
    "nvfp4": (_nvfp4, _compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group")),
    "fp8": (_fp8_blocks, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}),
    "fp8-channels": (
        _fp8_channels,
        _compressed("float-quantized", type="float", num_bits=8, strategy="channel", group_size=None),
    ),
    "modelopt-nvfp4": (_modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt-fp8": (_modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
}


def write_quantized(plain, folder, format, also=(), prefix="", skip=_NOT_A_PROJECTION):
    """The projections and the matrices in `also` are quantized. `plain` gets the weights that they stand for.

    Tensors are dealt out to three shards, so that a matrix's parts lie in several.
    """
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (write, settings), tensors, stored = FORMATS[format], load_file(plain / "model.safetensors"), {}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        for name, tensor in tensors.items():
            if name in also or (tensor.ndim == 2 and not re.search(skip, name)):
                parts, tensors[name] = write(*tensor.shape)
                stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
            else:
                stored[name] = tensor
    files = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(stored)}
    for file in set(files.values()):
        save_file(
            {prefix + one: stored[one].contiguous() for one in files if files[one] == file}, folder / file
        )
    index = {"weight_map": {prefix + name: file for name, file in files.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((plain / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save_file({name: one.clone() for name, one in tensors.items()}, plain / "model.safetensors")
    return folder
