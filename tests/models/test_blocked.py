"""Weights in oneDNN's layout, against the same weights held plainly. Tiny models get it only here."""

import functools

import pytest
import torch
from adapters import write_adapter
from engines import Engine
from models.test_gemma import first_pass, start
from models.test_quantized import DATA, IDS, assert_same_reply, error
from models.tiny import write_tiny
from quantized import QUANTIZED, write_reference

from sangam.core.settings import Settings
from sangam.kernels.backend import Kernels
from sangam.kernels.blocked import allocate, matrix
from sangam.kernels.blocked.allocate import new_blocked
from sangam.kernels.blocked.matrix import BlockedInt8Matrix, BlockedMatrix
from sangam.kernels.matmul import reference as products
from sangam.kernels.packed.codes import AT_LOAD, quantize

GOLDEN = DATA / "golden"


def needs(dtype):
    if new_blocked((256, 256), dtype) is None:
        pytest.skip(f"oneDNN has no blocked {dtype} on this CPU")


def blocked(make, *arguments, **options):
    needs(torch.int8 if options.get("quantization") else torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(allocate, "SHORTEST_SIDE", 32)
        engine = make(*arguments, **options)
    assert any(isinstance(one, BlockedMatrix) for one in engine.loaded.weights.by_checkpoint_name().values())
    return engine


@pytest.mark.skipif(
    torch.__version__ < "2.13" or torch.cpu._is_amx_tile_supported(),
    reason="the float32 layout is known only from PyTorch 2.13 on CPUs without AMX",
)
def test_an_x86_cpu_gets_the_layout():
    """A new layout in oneDNN would otherwise go unnoticed, since it only makes the CPU slower."""
    assert (new_blocked((256, 256), torch.float32) is not None) == allocate.has_onednn()


def test_without_onednn_or_with_an_unknown_layout_weights_are_plain(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
        assert new_blocked((256, 256), torch.float32) is None
    monkeypatch.setattr(allocate, "_find_layout", allocate._find_layout.__wrapped__)
    monkeypatch.setattr(allocate, "_BLOCKS", (128,))
    assert new_blocked((256, 256), torch.float32) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_read_and_write_a_padded_matrix(dtype):
    needs(dtype)
    torch.manual_seed(0)
    weights, x = torch.randn(330, 268).to(dtype), torch.randn(5, 268).to(dtype)
    held = new_blocked((330, 268), dtype)
    for rows in slice(0, None, 2), slice(1, 101, 2), slice(101, None, 2):
        held[rows].copy_(weights[rows])
    assert held.read().equal(weights)
    assert held[3::2].read(torch.tensor([9, 0, 9])).equal(weights[[21, 3, 21]])
    assert error(held.multiply(x).float(), x.float() @ weights.float().T) < torch.finfo(dtype).eps * 4


def test_the_layout_follows_the_number_of_threads(request):
    needs(torch.float32)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    weights = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    for threads in 1, 16:  # with AVX2, blocks of 64 and then of 16
        torch.set_num_threads(threads)
        held = new_blocked((256, 256), torch.float32)
        held.copy_(weights)
        assert held.multiply(torch.eye(256)).equal(weights.T)


@pytest.mark.parametrize(("terms", "bound"), [(1, 3e-2), (2, 1e-4), (3, 5e-7)])
def test_each_int8_term_is_finer_and_rows_do_not_affect_each_other(terms, bound):
    needs(torch.int8)
    torch.manual_seed(0)
    codes, x = quantize(torch.randn(330, 268), AT_LOAD["int8"]), torch.randn(6, 268)
    x[0], x[1, 7], x[2, 7], x[3] = 0, torch.nan, torch.inf, x[3] * 1e6
    held = new_blocked((330, 268), torch.int8, terms)
    held.store(codes.codes, codes.row_scales)
    product, exact = held.multiply(x), x.double() @ codes.dequantize().double().T
    assert not product[0].any() and not product[1:3].isfinite().any()
    assert all(error(product[row], exact[row]) < bound for row in (3, 4, 5))
    assert held.multiply(x[5].repeat(6, 1))[5].equal(product[5])


def test_one_large_input_leaves_the_others_their_precision():
    needs(torch.int8)
    torch.manual_seed(0)
    weights, x = torch.randn(256, 512), torch.randn(4, 512)
    weights[:, 7], x[:, 7] = 0, 50
    codes, held = quantize(weights, AT_LOAD["int8"]), new_blocked((256, 512), torch.int8, terms=1)
    for half in slice(0, None, 2), slice(1, None, 2):
        held[half].store(codes.codes[half], codes.row_scales[half])
    assert error(held.multiply(x), x @ weights.T) < 0.06  # 0.11 or more without the rotation


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["qwen2-mdlm", "llada2"])
def test_without_onednn_16_bits_are_multiplied_in_float32_and_no_less_exactly(family, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(products, "SLAB_WEIGHTS", 1500)  # the last slab is shorter
    assert products.is_faster_widened(torch.empty(len(IDS), 8, dtype=dtype))
    exact = Engine(GOLDEN / family).logits(IDS)
    engine = Engine(GOLDEN / family, dtype=str(dtype).removeprefix("torch."))
    widened = engine.logits(IDS)
    monkeypatch.setattr(products, "_FEWEST_WIDENED_ROWS", 10**6)
    assert error(widened, exact) < 1.5 * error(engine.logits(IDS), exact)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", ["qwen2-mdlm", "llada2"])
def test_a_model_has_the_same_logits_and_fingerprint(family, quantization, monkeypatch):
    monkeypatch.setattr(matrix, "_LARGEST_PRODUCT", 0)
    engine = blocked(Engine, GOLDEN / family, quantization=quantization)
    plain = Engine(GOLDEN / family, quantization=quantization)
    assert error(engine.logits(IDS * 2), plain.logits(IDS * 2)) < 1e-5
    assert engine.loaded.weights.fingerprint() == plain.loaded.weights.fingerprint()


def test_diffusion_gemma_has_the_same_logits():
    assert error(first_pass(blocked(start, kernels=Kernels())), first_pass(start())) < 1e-5


@pytest.mark.parametrize("name", ["ct-int8-channel", "ct-mixed-head"])
def test_a_sharded_checkpoint_gives_the_reply_of_its_dequantized_weights(tmp_path, name):
    needs(torch.int8)
    assert_same_reply(blocked(Engine, QUANTIZED[name], ranks=2), Engine(write_reference(tmp_path, name)))


def test_adapters_are_added_to_blocked_layers_and_a_tied_head(tmp_path):
    base = write_tiny(tmp_path, "qwen3-mdlm")
    options = {"lora_modules": [f"one={write_adapter(tmp_path / 'one', base, 4)}"]}
    assert (
        error(blocked(Engine, base, **options).logits(IDS, 1), Engine(base, **options).logits(IDS, 1)) < 1e-5
    )


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_weights_can_be_replaced_while_a_model_is_loaded(tmp_path, quantization):
    folder = write_tiny(tmp_path, "qwen3-mdlm")
    engine, plain = (
        make(folder, quantization=quantization, load_format="dummy")
        for make in (lambda *one, **options: blocked(Engine, *one, **options), Engine)
    )
    before = engine.logits(IDS)
    assert error(before, plain.logits(IDS)) < 1e-5
    for one in engine, plain:
        one.loaded.weights.load(folder, lambda _: None)
    assert error(engine.logits(IDS), plain.logits(IDS)) < 1e-5 < error(before, plain.logits(IDS))


@pytest.mark.parametrize(
    ("folder", "options", "terms"),
    [
        (GOLDEN / "sdar", {"quantization": "int8"}, 1),
        (QUANTIZED["gptq-int8-channel"], {}, 2),
    ],
)
def test_in_bfloat16_only_int8_at_load_rounds_the_inputs(folder, options, terms):
    needs(torch.int8)
    engine = blocked(Engine, folder, dtype="bfloat16", **options)
    weight = engine.loaded.weights.layers[0].qkv.weight
    assert isinstance(weight, BlockedInt8Matrix) and weight.terms == terms
    assert error(engine.logits(IDS), Engine(folder, **options).logits(IDS)) < 0.1


def test_by_default_int8_rounds_inputs_on_every_worker_and_takes_the_faster_dtype(monkeypatch):
    options = {"dtype": "auto", "quantization": "int8"}
    weights = blocked(Engine, GOLDEN / "sdar", **options).loaded.weights
    later = Settings(model="", **options).following(str(weights.like.dtype).removeprefix("torch."))
    replacement = blocked(Engine, GOLDEN / "sdar", **options | {"dtype": later.dtype}).loaded.weights
    assert weights.layers[0].qkv.weight.terms == replacement.layers[0].qkv.weight.terms == 1
    assert weights.like.dtype == (
        torch.bfloat16 if new_blocked((256, 256), torch.bfloat16) else torch.float32
    )
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(allocate, "SHORTEST_SIDE", 32)
    assert Engine(GOLDEN / "sdar", **options).loaded.weights.like.dtype == torch.float32
