"""Layers that share K and V or hold recurrent state too, and the fallback."""

import copy

import pytest
import torch
from sample_models import (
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


def gemma4(pairs=1, *, global_head_dim=72, **settings):
    """By default its full-attention layers have a head dim that Thrud does not serve."""
    settings |= {"layer_types": ["sliding_attention", "full_attention"] * pairs}
    return random_model(
        "gemma4_text", num_hidden_layers=2 * pairs, global_head_dim=global_head_dim, **settings
    )


@pytest.mark.filterwarnings("ignore:thrud.enable")
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize(("attention", "head_dim"), [("eager", 72), ("sdpa", 72), ("sdpa", 512)])
def test_layers_that_share_k_and_v_may_take_only_the_last_queries(attention, head_dim, cache):
    stock = gemma4(2, num_kv_shared_layers=2, global_head_dim=head_dim)
    model = copy.deepcopy(stock)
    model.set_attn_implementation(attention)
    thrud.enable(model, "fp16", fallback=True)
    ids, mask = left_padded("cpu")
    assert reply_error(stock, reply(model, ids, mask, cache_implementation=cache)) < 0.02
    for options in ({"use_cache": False}, {}):
        options |= {"attention_mask": mask, "logits_to_keep": 3}
        real = mask[:, -3:].bool()
        assert error(model(ids, **options).logits[real], stock(ids, **options).logits[real]) < 0.02


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_layer_that_is_not_served_can_keep_its_stock_cache(attention, cache):
    model, reason = gemma4(), "head size 72"
    model.set_attn_implementation(attention)
    with pytest.raises(thrud.UnsupportedError, match=f"1 of 2 .*{reason}.*fallback=True"):
        thrud.enable(model, "fp16")
    with pytest.warns(UserWarning, match=f"1 of 2 .* keep their stock cache.*{reason}") as caught:
        thrud.enable(model, "fp16", fallback=True)
    assert len(caught) == 1
    outputs = reply(model, *left_padded("cpu"), cache_implementation=cache)
    assert paged(cache_of(outputs)) == [True, False]
    assert reply_error(gemma4(), outputs) < 0.01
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
        ("qwen3", {"head_dim": 72}, "every layer has head size 72"),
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
