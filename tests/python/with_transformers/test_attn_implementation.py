"""attn_implementation="thrud", wherever transformers takes the name."""

import pytest
import torch
from sample_models import cache_of, random_ids, random_model, transformers
from test_image_spans import with_images

import thrud
import thrud.integrations.transformers

IDS = random_ids(2, 24)
Auto = transformers.AutoModelForCausalLM


def by_name(folder):
    return Auto.from_pretrained(folder, attn_implementation="thrud")


def by_class(folder):
    options = {"attn_implementation": "thrud", "output_loading_info": True}
    return transformers.Qwen3ForCausalLM.from_pretrained(folder, **options)[0]


def by_config(folder):
    config = transformers.AutoConfig.from_pretrained(folder, attn_implementation="thrud")
    return Auto.from_pretrained(folder, config=config)


def by_setting(folder):
    model = Auto.from_pretrained(folder)
    for name in ("thrud", "eager", "thrud"):
        model.set_attn_implementation(name)
    return model


@pytest.mark.parametrize("load", [by_name, by_class, by_config, by_setting])
def test_the_name_does_what_enable_does(load, tmp_path):
    random_model("qwen3").save_pretrained(tmp_path)
    model = load(tmp_path)
    assert model.config._attn_implementation == "thrud"
    assert torch.equal(model(IDS).logits, thrud.enable(random_model("qwen3"))(IDS).logits)


def test_a_model_made_from_a_config():
    model = Auto.from_config(random_model("qwen3").config, attn_implementation="thrud").eval()
    assert cache_of(model(IDS)).layers[0].pages.format == "fp6"


@pytest.mark.parametrize("name", ["thrud", {"text_config": "thrud"}], ids=str)
def test_a_vision_tower_keeps_stock_attention(name, tmp_path):
    with torch.no_grad():
        with_images("gemma3", 2).save_pretrained(tmp_path)
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(tmp_path, attn_implementation=name)
    assert model.config.vision_config._attn_implementation == "sdpa"
    assert cache_of(model(IDS % 200, use_cache=True)).layers[0].pages.format == "fp6"


def test_a_model_that_cannot_be_served_is_refused_as_it_loads(tmp_path):
    random_model("qwen3", head_dim=72).save_pretrained(tmp_path)
    with pytest.raises(thrud.UnsupportedError, match="head size 72"):
        by_name(tmp_path)
