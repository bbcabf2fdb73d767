"""Layers that share K and V or hold recurrent state too, image spans, and the fallback."""

import copy

import pytest
import torch
from sample_models import (
    WINDOW,
    cache_of,
    error,
    passing,
    random_ids,
    random_model,
    transformers,
)
from test_generation import generate, left_padded, reply_error
from test_static_cache import compiling, counting_compiler

import thrud
from thrud.integrations.transformers import PagedLayer, load_cache, save_cache

IMAGE = 250
SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIGLIP |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def paged(cache):
    return [isinstance(layer, PagedLayer) for layer in cache.layers]


def reply(model, ids, mask, **options):
    options = {"max_new_tokens": 24, "return_dict_in_generate": True, **options}
    return model.generate(ids, attention_mask=mask, output_logits=True, **options)


def test_layers_that_share_k_and_v_read_one_set_of_pages(device):
    stock = random_model("gemma3n_text").to(device)
    model = thrud.enable(copy.deepcopy(stock), "fp16")
    outputs = reply(model, *left_padded(device))
    assert reply_error(stock, outputs) < 0.01
    assert sum(paged(cache_of(outputs))) == 2

    ids = random_ids(1, 40, device=device)
    uncached = thrud.enable(model)(ids, use_cache=False).logits
    assert error(uncached, model(ids).logits) < 1e-4


def test_a_layer_with_attention_and_recurrent_state(device):
    stock = random_model("falcon_h1").to(device)
    model = thrud.enable(copy.deepcopy(stock), "fp16")
    assert reply_error(stock, generate(model, *left_padded(device))) < 0.01

    ids, swap = random_ids(2, 20, device=device), torch.tensor([1, 0], device=device)
    cache = cache_of(model(ids.flip(1)))
    cache.reset()
    model(ids[:, :19], **passing(cache))
    cache.reorder_cache(swap)
    logits = model(ids[swap, 19:], **passing(cache)).logits
    assert error(logits, stock(ids[swap]).logits[:, 19:]) < 0.01


def with_images(kind, text_family, **settings):
    text = random_model(text_family, sliding_window=WINDOW, layer_types=None).config.to_dict()
    text["layer_types"] = ["sliding_attention", "full_attention"]
    vision = {"model_type": "siglip_vision_model", "projection_dim": 64, **SIGLIP}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, image_token_index=IMAGE, **settings
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():
            weight.normal_(0, 0.05)
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "cache"), [("gemma3", None), ("gemma3", "static"), ("paligemma", None)]
)
def test_image_tokens_see_each_other(kind, cache, device):
    ids = random_ids(2, 45).clamp(max=IMAGE - 1)
    ids[1, :7] = 0
    ids[0, 3:7] = ids[1, 30:34] = IMAGE
    if kind == "gemma3":
        stock, types = with_images(kind, "gemma3_text", mm_tokens_per_image=4), ids == IMAGE
    else:  # The whole prompt is one span, and longer than the window.
        stock, types = with_images(kind, "gemma2", projection_dim=64, hidden_size=64), ids < 0
    inputs = {"token_type_ids": types.long(), "pixel_values": torch.randn(2, 3, 28, 28)}
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    ids, stock = ids.to(device), stock.to(device)
    inputs |= {"max_new_tokens": 3, "suppress_tokens": [IMAGE], "disable_compile": True}

    expected = reply(stock, ids, (ids != 0).long(), **inputs)
    model = thrud.enable(stock, "fp16")
    outputs = reply(model, ids, (ids != 0).long(), cache_implementation=cache, **inputs)
    assert all(paged(cache_of(outputs)))
    assert error(torch.stack(outputs.logits), torch.stack(expected.logits)) < 0.005


def test_a_cache_may_have_more_layers_than_its_decoder(tmp_path):
    sizes = {"d_model": 64, "decoder_attention_heads": 1, "decoder_ffn_dim": 16, "vocab_size": 256}
    config = transformers.BartConfig(encoder_layers=3, decoder_layers=2, **sizes)
    model, ids = thrud.enable(transformers.BartForCausalLM(config).eval()), random_ids(1, 9)
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    model(ids[:, :8], **passing(cache))
    save_cache(model, cache, tmp_path / "cache")
    logits = model(ids[:, 8:], **passing(load_cache(model, tmp_path / "cache"))).logits
    assert error(logits, model(ids).logits[:, 8:]) < 0.01


def test_a_call_may_be_bidirectional():
    stock, ids = random_model("qwen3"), random_ids(2, 24)
    expected = stock(ids, is_causal=False).logits
    assert error(thrud.enable(stock, "fp16")(ids, is_causal=False).logits, expected) < 0.01


def gemma4(pairs=1, **settings):
    """Its full-attention layers have a head dim of 512."""
    settings |= {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 8}
    settings |= {"layer_types": ["sliding_attention", "full_attention"] * pairs}
    return random_model(
        "gemma4_text", num_hidden_layers=2 * pairs, sliding_window=WINDOW, **settings
    )


@pytest.mark.filterwarnings("ignore:thrud.enable")
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_layers_that_share_k_and_v_may_take_only_the_last_queries(attention, cache):
    stock = gemma4(2, num_kv_shared_layers=2)
    model = copy.deepcopy(stock)
    model.set_attn_implementation(attention)
    thrud.enable(model, "fp16", fallback=True)
    ids, mask = left_padded("cpu")
    assert reply_error(stock, reply(model, ids, mask, cache_implementation=cache)) < 0.02
    for options in ({"use_cache": False}, {}):
        options |= {"attention_mask": mask, "logits_to_keep": 3}
        real = mask[:, -3:].bool()
        assert error(model(ids, **options).logits[real], stock(ids, **options).logits[real]) < 0.02


def llama4():
    experts = {"num_local_experts": 1, "intermediate_size_mlp": 64}
    return random_model("llama4_text", attention_chunk_size=16, no_rope_layers=[1, 0], **experts)


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("build", "reason", "served"),
    [(gemma4, "head size 512", [True, False]), (llama4, "chunked attention", [False, True])],
)
def test_a_layer_that_is_not_served_can_keep_its_stock_cache(
    build, reason, served, attention, cache
):
    if build is llama4 and cache:
        pytest.importorskip("transformers", "5.18", reason="its Llama 4 fails on a static cache")
    model = build()
    model.set_attn_implementation(attention)
    with pytest.raises(thrud.UnsupportedError, match=f"1 of 2 .*{reason}.*fallback=True"):
        thrud.enable(model, "fp16")
    with pytest.warns(UserWarning, match=f"1 of 2 .* keep their stock cache.*{reason}") as caught:
        thrud.enable(model, "fp16", fallback=True)
    assert len(caught) == 1
    outputs = reply(model, *left_padded("cpu"), cache_implementation=cache)
    assert paged(cache_of(outputs)) == served
    assert reply_error(build(), outputs) < 0.01
    assert thrud.disable(model).config._attn_implementation == attention


@pytest.mark.filterwarnings("ignore:thrud.enable")
def test_stock_layers_compile_into_the_same_graph():
    torch.compiler.reset()
    model, graphs = thrud.enable(gemma4(), "fp16", fallback=True), []
    outputs = reply(model, *left_padded("cpu"), **compiling(counting_compiler(graphs)))
    assert reply_error(gemma4(), outputs) < 0.01
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("deepseek_v3", {"num_key_value_heads": 4, "q_lora_rank": 16}, "latent attention"),
        ("qwen3", {"head_dim": 96}, "every layer has head size 96"),
    ],
)
def test_the_fallback_never_stands_for_the_whole_model(family, settings, reason):
    with pytest.raises(thrud.UnsupportedError, match=reason):
        thrud.enable(random_model(family, **settings), fallback=True)


def test_cross_attention_is_refused_though_text_alone_skips_it():
    config = transformers.AutoConfig.for_model(
        "mllama_text_model",
        vocab_size=32,
        hidden_size=64,
        intermediate_size=16,
        pad_token_id=0,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_hidden_layers=2,
        cross_attention_layers=[1],
    )
    with pytest.raises(thrud.UnsupportedError, match="it has cross-attention"):
        thrud.enable(transformers.MllamaForCausalLM(config))
