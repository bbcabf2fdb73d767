"""A StaticCache in Thrud's pages, eagerly and compiled whole."""

import copy
import random
from unittest import mock

import pytest
import torch
from sample_models import (
    FAMILIES,
    RARER_FAMILIES,
    WINDOW,
    cache_of,
    error,
    passing,
    random_ids,
    random_model,
    transformers,
)
from test_generation import generate, left_padded, reply_error

import thrud


@pytest.fixture(autouse=True)
def _fresh_compiler_and_no_grad():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def enabled(family, device="cpu", format="fp16"):
    return thrud.enable(random_model(family).to(device), format)


def static_cache(model, tokens):
    return transformers.StaticCache(model.config, max_cache_len=tokens)


def counting_compiler(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    return backend


def compiling(backend):
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


@pytest.mark.parametrize("family", [*FAMILIES, *RARER_FAMILIES])
def test_generate_on_a_left_padded_batch(family, device):
    options = {"cache_implementation": "static", "disable_compile": True, "tokens": 40}
    outputs = generate(enabled(family, device), *left_padded(device), **options)
    assert reply_error(random_model(family).to(device), outputs) < 0.01


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_any_history_gives_what_a_growing_cache_gives(family, seed, device):
    model, dice = enabled(family, device), random.Random(seed)
    caches = static_cache(model, 400), transformers.DynamicCache(config=model.config)
    mask = torch.zeros(3, 0, dtype=torch.long, device=device)
    for step in range(14):
        new = dice.choice([1, 1, 2, 13, 14, 16, 37])
        ids = random_ids(3, new, seed=step, device=device)
        share = torch.tensor([[dice.choice([1, 1, 0.6, 0])] for _ in range(3)])
        mask = torch.cat([mask, (torch.rand(3, new) < share).to(mask)], 1)
        static, grown = (model(ids, attention_mask=mask, **passing(c)).logits for c in caches)
        real = mask[:, -new:].bool()
        assert static.isfinite().all()
        assert not real.any() or error(static[real], grown[real]) < 0.005

        action = dice.choice(["select", "copy", "crop", "reset", *["nothing"] * 3])
        if action == "select":
            chosen = torch.tensor(dice.choices(range(3), k=3), device=device)
            mask = mask[chosen]
            for cache in caches:
                cache.reorder_cache(chosen)
        elif action == "copy":
            caches = copy.deepcopy(caches)
        elif action == "reset" or (action == "crop" and family == "qwen3"):
            removed = mask.shape[1] if action == "reset" else dice.randint(1, new)
            mask = mask[:, :-removed]
            for cache in caches:
                cache.reset() if action == "reset" else cache.crop(-removed)


@pytest.mark.parametrize("family", ["llama", "gemma3n_text"])
def test_generate_decodes_in_one_graph(family):
    model, graphs = enabled(family), []
    options = compiling(counting_compiler(graphs))
    for ids in (left_padded("cpu")[0], random_ids(3, 9)):
        outputs = generate(model, ids, (ids != 0).long(), **options)
        assert reply_error(random_model(family), outputs) < 0.01
    assert len(graphs) == 1


def test_a_compiled_forward_takes_the_prompt_too():
    model, graphs = enabled("gemma2"), []
    model.forward = torch.compile(model.forward, fullgraph=True, backend=counting_compiler(graphs))
    outputs = generate(model, *left_padded("cpu"), cache_implementation="static")
    assert reply_error(random_model("gemma2"), outputs) < 0.01
    assert len(graphs) == 2


def test_a_prompt_in_compiled_chunks():
    ids = random_ids(2, 48)
    ids[1, :30] = 0
    outputs = generate(
        enabled("gemma2"), ids, (ids != 0).long(), prefill_chunk_size=24, **compiling("eager")
    )
    assert reply_error(random_model("gemma2"), outputs) < 0.01


def test_a_loop_of_ones_own_needs_no_mask_and_no_positions():
    model, ids = enabled("qwen3", format="fp6"), random_ids(2, 30)
    step = torch.compile(model, fullgraph=True, backend="aot_eager")
    cache = static_cache(model, 40)
    model(ids[:, :14], **passing(cache))
    logits = [step(token.clone(), **passing(cache)).logits for token in ids[:, 14:].split(1, 1)]
    assert error(torch.cat(logits, 1), model(ids).logits[:, 14:]) < 0.02


@pytest.mark.cuda
def test_a_token_is_one_cuda_graph():
    stock = random_model("gemma2").cuda()
    model = thrud.enable(copy.deepcopy(stock).bfloat16())
    config = transformers.CompileConfig(fullgraph=True)
    options = {"cache_implementation": "static", "compile_config": config}
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        outputs = generate(model, *left_padded("cuda"), tokens=40, **options)
    # The first token comes from the prompt, and the second from a warm-up.
    assert replay.call_count == 38
    assert reply_error(stock, outputs) < 0.3


def test_a_window_bounds_a_layers_pages():
    outputs = generate(enabled("gemma2"), random_ids(1, 300), cache_implementation="static")
    window, full = (layer.pages.num_pages * 16 for layer in cache_of(outputs).layers)
    assert window <= WINDOW + 32
    assert 323 <= full <= 323 + 16


def test_misuse_is_refused_and_leaves_the_cache_usable():
    model, ids = enabled("gemma2"), random_ids(2, 40)
    cache = static_cache(model, 40)
    model(ids[:, :30], **passing(cache))
    with pytest.raises(ValueError, match="holds 40 tokens, and this call would make 41"):
        model(ids[:, :11], **passing(cache))
    with pytest.raises(ValueError, match="1 rows but its cache has 2"):
        model(ids[:1, :1], **passing(cache))
    with pytest.raises(ValueError, match=r"attention_mask has shape \[2, 30\]"):
        model(ids[:, :1], attention_mask=torch.ones(2, 30), **passing(cache))
    with pytest.raises(thrud.UnsupportedError, match="attention_mask has changed"):
        model(ids[:, :1], attention_mask=torch.zeros(2, 31), **passing(cache))
    with pytest.raises(thrud.UnsupportedError, match="once its window has moved"):
        cache.crop(-5)
    assert error(model(ids[:, 30:], **passing(cache)).logits, model(ids).logits[:, 30:]) < 0.005
