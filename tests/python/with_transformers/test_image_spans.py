"""Image tokens that see each other, against the same model on transformers' plain attention."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from sample_models import WINDOW, cache_of, error, passing, random_ids, random_model, transformers
from test_layer_kinds import paged, reply

import thrud

IMAGE = 250
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "patch_size": 4}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def with_images(kind, side):
    """A model whose images are `side` tokens square."""
    text = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"model_type": "siglip_vision_model", "projection_dim": 64, "image_size": 4 * side}
    if kind == "gemma4":
        text |= {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2}
        text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"] * 2}
        vision = {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
        family, settings = "gemma4_text", {"image_token_id": IMAGE}
    elif kind == "gemma3":
        family, settings = (
            "gemma3_text",
            {"image_token_index": IMAGE, "mm_tokens_per_image": side**2},
        )
    else:
        family, settings = "gemma2", {"image_token_index": IMAGE, "projection_dim": 64}
    text_model = random_model(family, **text)
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text_model.config.to_dict(),
        vision_config=TOWER | vision,
        **settings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    model.get_decoder().load_state_dict(text_model.get_decoder().state_dict())
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():
            weight.normal_(0, 0.05)
    return model.eval()


def prompts(kind, side, device):
    """Two rows, one of them padded, with three images between them."""
    ids, size = random_ids(2, 70).clamp(max=IMAGE - 1), side**2
    ids[1, :7] = 0
    ids[0, 3 : 3 + size] = ids[0, 70 - size :] = ids[1, 30 : 30 + size] = IMAGE
    types = (ids == IMAGE).long()
    if kind == "paligemma":  # A row's first tokens are one span, which is longer than the window.
        types = (torch.arange(70) >= torch.tensor([[70], [70 if side == 2 else 60]])).long()
    inputs = {"token_type_ids": types, "pixel_values": torch.randn(3, 3, 4 * side, 4 * side)}
    if kind == "gemma4":
        places = torch.cartesian_prod(*[torch.arange(2 * side)] * 2).expand(3, -1, -1)
        inputs = {"mm_token_type_ids": types, "pixel_values": torch.rand(3, 4 * size, 48)}
        inputs["image_position_ids"] = places
    return ids.to(device), {name: tensor.to(device) for name, tensor in inputs.items()}


@pytest.mark.parametrize("side", [2, 5], ids=["within the window", "longer than the window"])
@pytest.mark.parametrize(
    ("kind", "cache"),  # transformers' PaliGemma fails on a static cache.
    [*itertools.product(["gemma3", "gemma4"], [None, "static"]), ("paligemma", None)],
)
def test_image_tokens_see_each_other(kind, side, cache, device):
    stock, (ids, inputs) = with_images(kind, side).to(device), prompts(kind, side, device)
    inputs |= {"max_new_tokens": 3, "suppress_tokens": [IMAGE], "disable_compile": True}
    dynamic = reply(stock, ids, (ids != 0).long(), **inputs)
    inputs["cache_implementation"] = cache

    expected = reply(stock, ids, (ids != 0).long(), **inputs)
    if kind == "gemma4" and error(dynamic.logits[0], expected.logits[0]) > 0.1:
        pytest.skip("this transformers loses Gemma 4's spans on its own static cache, as 5.17 does")
    model = thrud.enable(stock, "fp16")
    with mock.patch.object(thrud, "attention", side_effect=thrud.attention) as attention:
        outputs = reply(model, ids, (ids != 0).long(), **inputs)
    assert paged(cache_of(outputs))[:2] == [True, True]
    assert error(torch.stack(outputs.logits), torch.stack(expected.logits)) < 0.005

    # Only a prompt's window layers, and only for a long span, take a GPU off its lean kernels.
    window_layers = model.config.text_config.num_hidden_layers // 2
    with_spans = sum("spans" in call.kwargs for call in attention.call_args_list)
    assert with_spans == (window_layers if side == 5 else 0)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "paligemma"])
def test_every_token_of_a_prompt_with_long_spans(kind, device):
    stock, (ids, inputs) = with_images(kind, 5).to(device), prompts(kind, 5, device)
    inputs["attention_mask"], real = (ids != 0).long(), ids != 0
    logits = thrud.enable(copy.deepcopy(stock), "fp16")(ids, **inputs).logits
    assert error(logits[real], stock(ids, **inputs).logits[real]) < 0.01


def test_an_image_may_follow_tokens_that_have_left_the_window(device):
    stock, (ids, inputs) = with_images("gemma3", 5).to(device), prompts("gemma3", 5, device)
    ids = torch.cat(
        [random_ids(2, 61, seed=1, device=device).clamp(max=IMAGE - 1), ids.clamp(min=1)], 1
    )
    inputs["token_type_ids"] = (ids == IMAGE).long()
    model = thrud.enable(copy.deepcopy(stock), "fp16")
    cache = cache_of(model(ids[:, :61], use_cache=True))
    logits = model(ids[:, 61:], **inputs, **passing(cache)).logits
    assert any(cache.layers[0].layout.dropped_pages)
    assert error(logits, stock(ids, **inputs).logits[:, 61:]) < 0.01
