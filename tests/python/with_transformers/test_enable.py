"""What thrud.enable changes, what it leaves alone, and what it refuses."""

import copy
import random
import re

import pytest
import torch
from sample_models import cache_of, error, passing, random_ids, random_model, transformers

import thrud
from thrud.integrations.transformers import calibration

IDS = random_ids(2, 24)


@pytest.fixture
def model():
    return thrud.enable(random_model("qwen3"))


def snapshot(model):
    """Every module's attributes and hooks, by identity, and what its config holds."""
    modules = [
        ({name: id(value) for name, value in vars(module).items()}, len(module._forward_pre_hooks))
        for module in model.modules()
    ]
    return modules, model.config.to_dict(), model.config._attn_implementation


def test_enabling_is_repeatable_and_leaves_random_state_and_modes_alone(model):
    other = random_model("qwen3", attention_dropout=0.5).train()
    other.model.norm.eval()
    modes = [module.training for module in other.modules()]
    torch.manual_seed(7)
    states = torch.get_rng_state(), random.getstate()
    assert thrud.enable(other) is other
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert [module.training for module in other.modules()] == modes
    with pytest.raises(thrud.UnsupportedError, match=r"model\.eval\(\)"):
        other(IDS)
    assert torch.equal(other.eval()(IDS).logits, model(IDS).logits)


def test_enabling_again_changes_the_format_and_refuses_the_old_cache(model):
    first = model(IDS)
    assert cache_of(thrud.enable(model, format="fp8")(IDS)).layers[0].pages.format == "fp8"
    with pytest.raises(ValueError, match=r"holds fp6 on cpu.*now uses fp8"):
        model(IDS, **passing(cache_of(first)))
    assert torch.equal(thrud.enable(model)(IDS).logits, first.logits)
    assert sum(len(module._forward_pre_hooks) for module in model.modules()) == 2


def test_a_model_that_shares_the_config_is_not_affected():
    first = random_model("qwen3")
    second = type(first)(first.config)
    before = second(IDS).logits
    thrud.enable(first)
    assert torch.equal(second(IDS).logits, before)


def test_copies_stay_enabled_and_saved_models_do_not(model, tmp_path):
    assert torch.equal(copy.deepcopy(model)(IDS).logits, model(IDS).logits)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error(loaded(IDS).logits, random_model("qwen3")(IDS).logits) < 1e-4


def test_backward_fails_until_stock_attention_is_set_again(model):
    with pytest.raises(thrud.UnsupportedError, match="no gradient"):
        model(IDS, labels=IDS).loss.backward()
    model.set_attn_implementation("eager")
    outputs = model(IDS, labels=IDS)
    outputs.loss.backward()
    assert torch.equal(outputs.logits, random_model("qwen3")(IDS).logits)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_disable_undoes_everything(tied):
    stock = random_model("qwen3", tie_word_embeddings=tied)
    model = thrud.enable(thrud.enable(copy.deepcopy(stock), "fp8"), linear=True, lm_head="fp8")
    model = thrud.disable(thrud.disable(copy.deepcopy(model)))
    assert [type(module) for module in model.modules()] == [type(m) for m in stock.modules()]
    assert not [name for module in model.modules() for name in vars(module) if "thrud" in name]
    assert not any(module._forward_pre_hooks for module in model.modules())
    outputs = model(IDS, labels=IDS)
    outputs.loss.backward()
    assert error(outputs.logits, stock(IDS).logits) <= (0 if tied else 0.05)
    assert error(thrud.enable(model, "fp16")(IDS).logits, outputs.logits) < 0.01


def test_weights_that_are_loaded_later_are_calibrated_for(model):
    other = random_model("qwen3", seed=1)
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(IDS).logits, thrud.enable(other)(IDS).logits)


def test_a_slow_calibration_shows_progress_and_a_quick_one_nothing(monkeypatch, capsys):
    transformers.logging.enable_progress_bar()
    monkeypatch.setattr(calibration, "_SECONDS_BEFORE_PROGRESS", 1000)
    thrud.enable(random_model("qwen3"))
    assert not capsys.readouterr().err
    monkeypatch.setattr(calibration, "_SECONDS_BEFORE_PROGRESS", 0)
    thrud.enable(random_model("qwen3"))
    assert re.search("Calibrating.*/2", capsys.readouterr().err)


def test_a_multimodal_model_has_only_its_text_decoder_switched():
    text = random_model("qwen3_5_text").config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    expected = model(IDS).logits
    outputs = thrud.enable(model, "fp16")(IDS, use_cache=True)
    assert error(outputs.logits, expected) < 0.01
    assert cache_of(outputs).layers[1].pages.format == "fp16"
    assert model.model.visual.config._attn_implementation == "sdpa"


def t5():
    config = transformers.T5Config(vocab_size=32, d_model=16, d_ff=16, num_layers=1)
    return transformers.T5ForConditionalGeneration(config)


def bert():
    config = transformers.BertConfig(
        vocab_size=32, hidden_size=64, intermediate_size=16, num_attention_heads=1
    )
    return transformers.BertModel(config)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: random_model("qwen3", head_dim=72), "Qwen3ForCausalLM: .*head size 72"),
        (lambda: random_model("bloom"), "BloomForCausalLM: .*AttentionInterface"),
        (lambda: random_model("mamba"), "MambaForCausalLM: it has no attention"),
        (lambda: random_model("diffllama"), "DiffLlamaForCausalLM: .*attends more than once"),
        (lambda: random_model("doge"), "DogeForCausalLM: the model works on its attention mask"),
        (lambda: random_model("jetmoe"), "JetMoeForCausalLM: the model works on K or V"),
        (t5, "T5ForConditionalGeneration: .*encoder-decoder"),
        (bert, "BertModel: .*encoder attention"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_and_left_unchanged(build, reason):
    model = build().train()
    before = snapshot(model)
    with pytest.raises(thrud.UnsupportedError, match=reason):
        thrud.enable(model)
    assert snapshot(model) == before


def test_bad_arguments_are_named(model):
    with pytest.raises(ValueError, match=r"'fp5' is not one of .*fp6"):
        thrud.enable(model, format="fp5")
    with pytest.raises(TypeError, match="not Linear"):
        thrud.enable(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"attention_mask": torch.zeros(2, 1, 24, 24)}, "2-D attention_mask"),
        ({"attention_mask": torch.ones(2, 30)}, r"shape \[2, 30\]"),
        ({"position_ids": torch.arange(24)[None] % 12, "use_cache": False}, "packed"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused(model, options, reason):
    with pytest.raises(ValueError, match=reason):
        model(IDS, **options)


def test_a_window_that_only_the_stock_cache_would_apply_is_refused_once_it_matters():
    model = thrud.enable(random_model("llama", sliding_window=23))
    model(IDS[:, :23])
    with pytest.raises(thrud.UnsupportedError, match="sliding window of 23"):
        model(IDS)


def test_a_refused_call_leaves_the_cache_usable(model):
    mask = torch.ones(2, 25, dtype=torch.long)
    mask[0, :5] = 0
    cache = cache_of(model(IDS, attention_mask=mask[:, :24]))
    expected = model(IDS[:, :1], attention_mask=mask, **passing(copy.deepcopy(cache))).logits
    with pytest.raises(thrud.UnsupportedError, match="attention_mask has changed"):
        model(IDS[:, :1], **passing(cache))
    with pytest.raises(ValueError, match="1 rows but its cache has 2"):
        model(IDS[:1, :1], **passing(cache))
    assert torch.equal(model(IDS[:, :1], attention_mask=mask, **passing(cache)).logits, expected)


def test_stock_caches_never_bypass_thrud(model):
    filled = cache_of(random_model("qwen3")(IDS))
    with pytest.raises(thrud.UnsupportedError, match="filled without Thrud"):
        model(IDS, **passing(filled))
    static = transformers.StaticCache(model.config, max_cache_len=64)
    random_model("qwen3")(IDS, **passing(static))
    with pytest.raises(thrud.UnsupportedError, match="filled without Thrud"):
        model(IDS, **passing(static))
