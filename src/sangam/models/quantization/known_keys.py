"""The keys that the quantization libraries write, so that any other can be named in a warning.

Each is read or refused by `config`, or says how the codes were found, or which modules or kernels to use.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sangam.models.quantization.config import CONFIG_KEYS

_OF_FORMAT = """
    quant_method method provider format checkpoint_format packing_format pack_dtype is_marlin_format fmt
    bits w_bit group_size q_group_size sym zero_point desc_act static_groups data_type scale_dtype dynamic
    extra_config weight_block_size scale_fmt expert_dtype activation_scheme config_groups sparsity_config
    quantization_status global_compression_ratio meta
"""
_OF_MODULES = """
    ignore ignored_layers lm_head modules_to_not_convert modules_to_convert modules_in_block_to_quantize
    block_name_to_quantize module_name_preceding_first_block to_quant_block_names quant_block_list
    regex_config supported_types model_name_or_path model_file_base_name
"""
_OF_CALIBRATION = """
    dataset tokenizer batch_size pad_token_id model_seqlen seqlen nsamples iters lr minmax_lr amp mse
    damp_percent damp_auto_increment true_sequential cache_block_outputs gradient_accumulate_steps
    low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
"""
_OF_KERNELS = """
    backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse
    fuse_max_seq_len modules_to_fuse run_compressed dequantize use_optimized_inference
"""
_OF_MODELOPT = """
    producer quant_library quantization quant_algo group_size quantized_layers exclude_modules has_zero_point
    pre_quant_scale kv_cache_quant_algo kv_cache_scheme kv_cache_quantized_layers
"""
_OF_GROUP = "targets weights input_activations output_activations format"
_OF_WEIGHTS = """
    num_bits type symmetric group_size strategy block_structure dynamic actorder scale_dtype zp_dtype
    observer observer_kwargs
"""
_HARMLESS = re.compile(r"_.*|act_.*|(.*_)?version")  # auto-round's act_* say how to round activations


def unknown_quantization_keys(config: Mapping[str, Any]) -> Iterator[str]:
    """Their paths, in a config that `read_quantization` has accepted."""
    if not (key := next(filter(config.get, CONFIG_KEYS), None)):
        return
    settings = config[key]
    yield from _unknown(
        key, settings, _OF_FORMAT + _OF_MODULES + _OF_CALIBRATION + _OF_KERNELS + _OF_MODELOPT
    )
    yield from _unknown(f"{key}.quantization", settings.get("quantization"), _OF_MODELOPT)
    if isinstance(groups := settings.get("config_groups"), dict):
        for name, group in groups.items():
            if isinstance(group, dict):
                yield from _unknown(path := f"{key}.config_groups.{name}", group, _OF_GROUP)
                yield from _unknown(f"{path}.weights", group.get("weights"), _OF_WEIGHTS)


def _unknown(path: str, section: object, known: str) -> Iterator[str]:
    for key, value in section.items() if isinstance(section, dict) else ():
        if value not in (None, {}, []) and key not in known.split() and not _HARMLESS.fullmatch(key):
            yield f"{path}.{key}"
