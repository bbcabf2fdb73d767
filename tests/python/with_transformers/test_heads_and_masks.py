"""Rarer head shapes, chunks, ALiBi and the value gain, against transformers' plain attention."""

import copy
import random
from unittest import mock

import pytest
import torch
from sample_models import (
    CHUNK,
    HEAD_FAMILIES,
    cache_of,
    error,
    passing,
    random_ids,
    random_model,
    transformers,
)
from test_forward import TOLERANCE
from test_generation import generate, left_padded, reply_error
from test_prompt_cache import check_continues_alike, dynamic, static
from test_static_cache import counting_compiler

import thrud
from thrud.integrations.transformers import prefill

FAMILIES = [*HEAD_FAMILIES, "llama4_text", "falcon"]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def stock_model(family, device="cpu", **settings):
    if family == "falcon":
        if not transformers.FalconModel._can_set_attn_implementation():
            pytest.skip("this release's Falcon takes no attention function")
        settings |= {"alibi": True, "hidden_size": 6 * 32, "num_attention_heads": 6}
    return random_model(family, **settings).to(device)


def needs_llama4_on_a_static_cache():
    pytest.importorskip("transformers", "5.18", reason="its Llama 4 fails on a static cache")


def in_steps(model, ids, mask, sizes, cache=None):
    """The logits of a padded batch that is read in steps of these sizes."""
    positions, logits, end = (mask.cumsum(1) - 1).clamp(min=0), [], 0
    for size in sizes:
        new, end = slice(end, end + size), end + size
        step = {"attention_mask": mask[:, :end], "position_ids": positions[:, new]}
        outputs = model(ids[:, new], **step, **passing(cache), use_cache=True)
        cache = cache_of(outputs)
        logits.append(outputs.logits)
    return torch.cat(logits, 1)


def error_of_rows(stock, ids, mask, logits):
    """Against the stock model reading each row alone, without its padding."""
    rows = zip(ids, mask.bool(), logits, strict=True)
    return max(error(got[real], stock(row[real][None]).logits[0]) for row, real, got in rows)


@pytest.mark.parametrize("format", ["fp16", "fp8", "fp6"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_in_steps(family, format, device):
    stock, ids = stock_model(family, device), random_ids(2, 70, device=device)
    ids[1, :7] = 0
    model = thrud.enable(copy.deepcopy(stock), format)
    logits = in_steps(model, ids, ids != 0, [31, 1, 1, 1, 30, 1, 1, 1, 3])
    assert error_of_rows(stock, ids, ids != 0, logits) < TOLERANCE[format]


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family, device):
    stock = stock_model(family, device)
    outputs = generate(thrud.enable(copy.deepcopy(stock), "fp16"), *left_padded(device))
    assert reply_error(stock, outputs) < 0.01


@pytest.mark.parametrize("family", ["mimo_v2_flash", "gemma4_text", "llama4_text"])
def test_a_prompt_and_its_reply_compile_to_one_graph_each(family):
    if family == "llama4_text":
        needs_llama4_on_a_static_cache()
    torch.compiler.reset()
    stock, graphs = stock_model(family), []
    model = thrud.enable(copy.deepcopy(stock), "fp16")
    model.forward = torch.compile(model.forward, fullgraph=True, backend=counting_compiler(graphs))
    outputs = generate(model, *left_padded("cpu"), cache_implementation="static")
    assert reply_error(stock, outputs) < 0.01
    assert len(graphs) == 2


def test_alibi_on_a_static_cache_with_a_compiled_step():
    torch.compiler.reset()
    stock, ids = stock_model("falcon"), random_ids(2, 30)
    model = thrud.enable(copy.deepcopy(stock), "fp16")
    cache, mask = static(model.config), torch.ones(2, 160)
    model(ids[:, :27], **passing(cache))
    step = torch.compile(model, fullgraph=True, backend="eager")
    tokens = ids[:, 27:].split(1, 1)
    logits = [step(x.clone(), attention_mask=mask, **passing(cache)).logits for x in tokens]
    assert error(torch.cat(logits, 1), stock(ids).logits[:, 27:]) < 0.01


@pytest.mark.parametrize("cache", [dynamic, static, lambda config: transformers.DynamicCache()])
@pytest.mark.parametrize("chunk", [7, 16, 24])
def test_chunks_count_a_rows_own_tokens_whatever_its_padding(chunk, cache, device):
    if cache is static:
        needs_llama4_on_a_static_cache()
    stock, dice = (
        stock_model("llama4_text", device, attention_chunk_size=chunk),
        random.Random(chunk),
    )
    model = thrud.enable(copy.deepcopy(stock), "fp16")
    sizes = dice.sample([37, 33, 21, 17, 16, 13, 5, 2, *[1] * 14], k=22)
    ids = random_ids(3, sum(sizes), device=device)
    ids[1, :19] = ids[2, 40:45] = ids[2, 90:93] = 0
    logits = in_steps(model, ids, ids != 0, sizes, cache(model.config))
    assert error_of_rows(stock, ids, ids != 0, logits) < TOLERANCE["fp16"]


@pytest.mark.parametrize("cache", [dynamic, static])
def test_decoding_frees_earlier_chunks_and_needs_no_chunk_mask(cache):
    needs_llama4_on_a_static_cache()
    model, ids = thrud.enable(stock_model("llama4_text")), random_ids(2, 100)
    ids[1, :5] = 0
    cache = cache(model.config)
    with mock.patch.object(thrud, "attention", side_effect=thrud.attention) as attention:
        in_steps(model, ids, ids != 0, [80, *[1] * 20], cache)
    chunks = [call.kwargs["attention_chunk"] for call in attention.call_args_list]
    assert chunks == [CHUNK] + [None] * 41
    assert cache.layers[0].pages.num_pages * 16 <= 2 * (CHUNK + 32)


def test_packed_sequences_are_refused_under_chunks_too():
    model = thrud.enable(stock_model("llama4_text", no_rope_layers=[1, 1]))
    with pytest.raises(thrud.UnsupportedError, match="packed"):
        model(random_ids(1, 24), position_ids=torch.arange(24)[None] % 12, use_cache=False)


@pytest.mark.parametrize("family", ["phi3", "llama4_text", "falcon"])
def test_long_prompts_keep_their_shapes_and_masks_on_the_dense_route(family, monkeypatch):
    settings = {"attention_chunk_size": 80} if family == "llama4_text" else {}
    stock, ids = stock_model(family, **settings), random_ids(1, 140)
    monkeypatch.setenv("THRUD_PREFILL", "dense")
    monkeypatch.setattr(prefill, "_route", prefill._route.__wrapped__)
    model = thrud.enable(copy.deepcopy(stock), "fp16")
    assert error(in_steps(model, ids, ids != 0, [70, 70]), stock(ids).logits) < 0.01


@pytest.mark.parametrize("family", ["mimo_v2_flash", "gemma4_text", "llama4_text"])
def test_a_saved_cache_continues_bit_for_bit(family, tmp_path):
    check_continues_alike(lambda: thrud.enable(stock_model(family)), dynamic, tmp_path / "a", "cpu")


def with_value_outliers(device="cpu"):
    """The same function as without them, since the output projection undoes each."""
    model = random_model("llama").to(device)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.view(2, 64, -1)[:, [3, 40]] *= 50
        layer.self_attn.o_proj.weight.view(-1, 4, 64)[..., [3, 40]] /= 50
    return model


@pytest.mark.parametrize("format", ["fp6", "k6v4", "int4"])
def test_large_value_channels_cost_no_accuracy(format, device):
    ids = random_ids(2, 40, device=device)
    expected = random_model("llama").to(device)(ids).logits
    plain = thrud.enable(random_model("llama").to(device), format)(ids)
    planted = thrud.enable(with_value_outliers(device), format)(ids)
    assert cache_of(plain).layers[0].pages.calibration.value_gain is None
    assert (planted.logits - expected).norm() < 1.2 * (plain.logits - expected).norm()


def test_a_saved_cache_keeps_its_value_gain(tmp_path):
    check_continues_alike(
        lambda: thrud.enable(with_value_outliers()), dynamic, tmp_path / "a", "cpu"
    )
