"""Forward calls through Thrud, against the same model on transformers' plain attention."""

import copy
import random

import pytest
import torch
from sample_models import (
    FAMILIES,
    WINDOW,
    cache_of,
    error,
    passing,
    random_ids,
    random_model,
    transformers,
)

import thrud
from thrud.integrations.transformers import PagedLayer

# Of any one token's logits. fp16 is close enough to expose a single wrongly masked token.
TOLERANCE = {"fp16": 0.01, "bf16": 0.05, "fp8": 0.3, "fp6": 0.3, "k6v4": 0.45, "int4": 0.8}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def pair(family, device, format="fp16"):
    return random_model(family).to(device), thrud.enable(random_model(family).to(device), format)


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_chunks_and_decode_match_the_stock_model(family, format, device):
    stock, model = pair(family, device, format)
    ids = random_ids(2, 70, device=device)
    logits, cache = [], None
    for chunk in ids.split([33, 1, 1, 30, 1, 1, 1, 1, 1], dim=1):
        outputs = model(chunk, **passing(cache))
        cache = cache_of(outputs)
        logits.append(outputs.logits)
    assert error(torch.cat(logits, 1), stock(ids).logits) < TOLERANCE[format]

    layers = [layer for layer in cache.layers if isinstance(layer, transformers.CacheLayerMixin)]
    assert layers
    for layer in layers:
        assert isinstance(layer, PagedLayer)
        assert (layer.pages.format, layer.keys, layer.values) == (format, None, None)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompt_tokens_attend_over_stored_pages_even_without_a_cache(family, device):
    stock, model = pair(family, device, "fp6")
    inputs = {"input_ids": random_ids(2, 40, device=device)}
    inputs["position_ids"] = torch.arange(700, 740, device=device)[None]
    uncached = model(**inputs, use_cache=False).logits
    assert error(uncached, model(**inputs).logits) < 1e-4
    assert 0.005 < error(uncached, stock(**inputs).logits) < TOLERANCE["fp6"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_any_history_of_padding_crops_and_reorders_gives_each_row_its_own_result(
    family, seed, device
):
    stock, model = pair(family, device)
    dice = random.Random(seed)
    torch.manual_seed(seed)
    ids = mask = torch.zeros(3, 0, dtype=torch.long, device=device)
    cache = transformers.DynamicCache(config=model.config)
    for step in range(12):
        rows, new = len(ids), dice.choice([1, 1, 5, 16, 37])
        ids = torch.cat([ids, random_ids(rows, new, seed=100 * seed + step, device=device)], 1)
        share = torch.tensor([[dice.choice([1, 1, 0.6, 0])] for _ in range(rows)])
        mask = torch.cat([mask, (torch.rand(rows, new) < share).to(mask)], 1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(
            ids[:, -new:], attention_mask=mask, position_ids=positions[:, -new:], **passing(cache)
        ).logits
        assert logits.isfinite().all()
        for row, real in enumerate(mask.bool()):
            if count := int(real[-new:].sum()):
                alone = stock(ids[row, real][None]).logits[0, -count:]
                assert error(logits[row, real[-new:]], alone) < TOLERANCE["fp16"]

        action = dice.choice(["crop", "select", "repeat", "copy", "nothing"])
        if action == "crop":
            kept = ids.shape[1] - dice.randint(0, new)
            cache.crop(kept - ids.shape[1])
            ids, mask = ids[:, :kept], mask[:, :kept]
        elif action == "select":
            chosen = torch.tensor(dice.choices(range(rows), k=dice.randint(1, 3)), device=device)
            cache.reorder_cache(chosen)
            ids, mask = ids[chosen], mask[chosen]
        elif action == "repeat" and rows < 3:
            cache.batch_repeat_interleave(2)
            ids, mask = ids.repeat_interleave(2, 0), mask.repeat_interleave(2, 0)
        elif action == "copy":
            original, cache = cache, copy.deepcopy(cache)
            for layer in original.layers:
                if layer.pages is not None:
                    layer.pages.data.fill_(255)
        assert cache.get_seq_length() == ids.shape[1]


def test_pages_grow_with_the_context_but_not_past_a_window(device):
    stock, model = pair("gemma2", device)
    ids = random_ids(1, 600, device=device)
    cache = transformers.DynamicCache(config=model.config)
    logits = torch.cat([model(chunk, **passing(cache)).logits for chunk in ids.split(12, 1)], 1)
    assert error(logits, stock(ids).logits) < TOLERANCE["fp16"]
    window, full = (layer.pages.num_pages * layer.pages.page_size for layer in cache.layers)
    assert window <= WINDOW + 12 + 32
    assert 600 <= full <= 600 * 1.125 + 18

    cache.crop(-300)
    with pytest.raises(thrud.UnsupportedError, match="left the sliding window"):
        model(ids[:, :1], **passing(cache))


def test_a_cache_made_without_a_config_is_adopted_and_can_be_reset():
    stock, model = pair("qwen3", "cpu")
    cache = transformers.DynamicCache()
    for ids in (random_ids(2, 20), random_ids(1, 9, seed=1)):
        cache.reset()
        assert error(model(ids, **passing(cache)).logits, stock(ids).logits) < TOLERANCE["fp16"]
        assert [type(layer) for layer in cache.layers] == [PagedLayer] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_can_be_moved_and_cast_after_enabling(dtype, format, device):
    stock, model = pair("qwen3", "cpu", format)
    ids = random_ids(1, 30)
    logits = model.to(device, dtype)(ids.to(device)).logits
    assert logits.dtype == dtype
    assert error(logits, stock(ids).logits) < TOLERANCE[format] + 0.05


def test_inference_mode_and_a_default_device_do_not_matter(device):
    stock, model = (random_model("gemma2").to(device) for _ in range(2))
    ids = random_ids(2, 40, device=device)
    mask = torch.ones_like(ids)
    mask[1, :7] = 0
    swap = torch.tensor([1, 0], device=device)
    with torch.inference_mode(), torch.device("meta" if device == "cpu" else device):
        thrud.enable(model, "fp16")
        cache = cache_of(model(ids[:, :30], attention_mask=mask[:, :30]))
        cache.reorder_cache(swap)
    logits = model(ids[swap, 30:], attention_mask=mask[swap], **passing(cache)).logits
    assert error(logits, stock(ids, attention_mask=mask).logits[swap, 30:]) < TOLERANCE["fp16"]


def test_autocast(device):
    stock, model = pair("qwen3", device)
    ids = random_ids(1, 30, device=device)
    with torch.autocast(str(device), torch.bfloat16):
        logits = model(ids).logits
    assert error(logits, stock(ids).logits) < 0.1
