"""`thrud.enable(linear=, lm_head=)`. `pytest -s` prints the heads' figures."""

import copy
import weakref
from unittest import mock

import pytest
import torch
from sample_models import (
    DATA,
    GPT2,
    SMOLLM2,
    error,
    hub_model,
    random_ids,
    random_model,
    transformers,
)

import thrud
from thrud.integrations.transformers.weights import QuantizedHead, ThrudLinear


def model_on(device, dtype=torch.bfloat16, **settings):
    return random_model("qwen3", **settings).to(device, dtype)


@torch.no_grad()
def logits_of(model, tokens=9):
    return model(random_ids(1, tokens, device=model.device)).logits


def kinds(model):
    return {type(module) for module in model.modules() if isinstance(module, torch.nn.Linear)}


@pytest.mark.parametrize("tokens", [1, 9, 200])
def test_linear_layers_run_on_thrud_and_give_the_same_logits(device, tokens):
    model = thrud.enable(model_on(device, attention_bias=True), "bf16")
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.o_proj.bias)
    expected, names = logits_of(model, tokens), list(model.state_dict())
    thrud.enable(model, "bf16", linear=True)
    with mock.patch.object(thrud, "linear", wraps=thrud.linear) as spy:
        assert error(logits_of(model, tokens), expected) < 0.03
    assert spy.call_count == 2 * 7 + 1
    assert list(model.state_dict()) == names
    assert kinds(thrud.enable(model, "bf16")) == {torch.nn.Linear}


@pytest.mark.parametrize("swap", [{"linear": True}, {"lm_head": "fp8"}], ids=str)
def test_parameters_mapped_from_an_odd_offset(swap):
    model = model_on("cpu", torch.float32, attention_bias=True)
    expected = logits_of(thrud.enable(copy.deepcopy(model), "bf16", **swap))
    for parameter in model.parameters():
        memory = bytearray(1) + parameter.detach().numpy().tobytes()
        parameter.data = torch.frombuffer(memory, dtype=torch.float32, offset=1).view_as(parameter)
    assert error(logits_of(thrud.enable(model, "bf16", **swap)), expected) < 0.01


def test_a_swapped_layer_still_has_gradients(device):
    layer = thrud.enable(model_on(device), linear=True).model.layers[0].mlp.up_proj
    layer(layer.weight.new_ones(2, 64)).sum().backward()
    assert (layer.weight.grad == 2).all()


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_the_fp8_head_frees_the_original_unless_it_is_tied(device, tied):
    model = thrud.enable(model_on(device, tie_word_embeddings=tied), "bf16")
    expected, original = logits_of(model), weakref.ref(model.lm_head.weight)
    thrud.enable(model, "bf16", lm_head="fp8")
    assert 0.015 < error(logits_of(model), expected) < 0.04
    assert (original() is not None) == tied
    assert len(model.model.embed_tokens.weight) == len(expected[0, 0])
    assert torch.equal(logits_of(copy.deepcopy(model).to(torch.bfloat16)), logits_of(model))
    if tied:
        assert torch.equal(logits_of(thrud.enable(model, "bf16")), expected)
    else:
        with pytest.warns(UserWarning, match="stays in fp8"):
            thrud.enable(model, "bf16")


def test_a_saved_model_keeps_its_head(tmp_path):
    model = model_on("cpu", vocab_size=2500, tie_word_embeddings=False)
    original = model.lm_head.weight.detach().clone()
    thrud.enable(model, linear=True, lm_head="fp8").save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error(loaded.lm_head.weight, original) < 0.05


def load_other_weights(model):
    tied = model.config.tie_word_embeddings
    model.load_state_dict(model_on(model.device, seed=1, tie_word_embeddings=tied).state_dict())


@torch.no_grad()
def write_to_the_embedding(model):
    model.get_input_embeddings().weight.neg_()


def assign_a_weight(model):
    model.lm_head.weight = model_on(model.device, seed=1).lm_head.weight


CHANGES = {
    "grown": lambda model: model.resize_token_embeddings(300, mean_resizing=False),
    "shrunk": lambda model: model.resize_token_embeddings(260),
    "reloaded": lambda model: model.load_state_dict(model.state_dict()),
    "loaded": load_other_weights,
    "written": write_to_the_embedding,
    "assigned": assign_a_weight,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_the_head_follows_a_model_that_changes_after_enable(device, format, tied, change):
    stock = model_on(device, tie_word_embeddings=tied)
    if change == "shrunk":
        stock.resize_token_embeddings(280, mean_resizing=False)
    model = copy.deepcopy(thrud.enable(copy.deepcopy(stock), "bf16", lm_head=format))
    for each in (stock, model):
        torch.manual_seed(0)
        CHANGES[change](each)
    assert type(model.lm_head) is QuantizedHead
    assert error(logits_of(model), logits_of(stock)) < 0.06
    assert error(model.state_dict()["lm_head.weight"].T, stock.lm_head.weight.T) < 0.05


def test_generation_with_both_swaps(device):
    model = thrud.enable(model_on(device), linear=True, lm_head="fp8")
    assert kinds(model) == {ThrudLinear, QuantizedHead}
    prompt = random_ids(2, 7, device=device)
    done = model.generate(
        prompt, max_new_tokens=4, return_dict_in_generate=True, output_logits=True
    )
    whole = model(done.sequences).logits  # With gradients on, as a careless caller has them.
    assert error(torch.stack(done.logits, dim=1), whole[:, 6:-1]) < 0.08
    with pytest.raises(RuntimeError, match="8-bit lm_head has no gradient"):
        whole.sum().backward()


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_swapped_layers_compile_whole(device, format):
    model = thrud.enable(model_on(device), linear=True, lm_head=format)
    layers = torch.nn.Sequential(model.model.layers[0].mlp, model.lm_head)
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        for rows in (3, 70):
            x = torch.randn(rows, 64).to(device, torch.bfloat16)
            assert torch.equal(compiled(x), layers(x))


def test_heads_that_cannot_be_converted_are_kept_with_a_warning():
    model = model_on("cpu")
    model.lm_head.__class__ = type("Linear4bit", (torch.nn.Linear,), {})
    with pytest.warns(
        UserWarning, match="stays as it is: it is a Linear4bit, so already quantised"
    ):
        thrud.enable(model, linear=True, lm_head="fp8")
    assert type(model.lm_head).__name__ == "Linear4bit"
    model = model_on("cpu", tie_word_embeddings=False)
    model.lm_head.weight.data[3, 3] = torch.inf
    with pytest.warns(UserWarning, match="stays as it is: in fp8 its KL from the original is nan"):
        assert kinds(thrud.enable(model, lm_head="fp8")) == {torch.nn.Linear}


def test_a_refused_call_changes_nothing():
    model = model_on("cpu")
    with pytest.raises(ValueError, match=r"lm_head is 'int4', but must be .*fp8.*int8"):
        thrud.enable(model, lm_head="int4")
    with (
        mock.patch.object(thrud, "quantize_weight", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        thrud.enable(model, linear=True, lm_head="fp8")
    assert kinds(model) == {torch.nn.Linear}


def test_gpt2s_head_is_too_poor_in_fp8():
    model, tokenizer = hub_model(GPT2)
    with pytest.warns(UserWarning, match="stays as it is: in fp8 its KL") as caught:
        thrud.enable(model, "bf16", tokenizer=tokenizer, lm_head="fp8")
    print(caught[0].message)
    assert type(model.lm_head) is torch.nn.Linear


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "most_kl"), [(SMOLLM2, 0.002), (GPT2, 0.02), ("EleutherAI/pythia-410m", 0.0005)]
)
def test_the_int8_head_has_at_most_a_third_of_fp8s_kl(name, most_kl):
    model, tokenizer = hub_model(name)
    texts = [(DATA / f"{kind}.txt").read_text() for kind in ("prose", "code")]
    token_ids = torch.tensor([tokenizer.encode(text)[:256] for text in texts])
    hidden, head = model.base_model(token_ids).last_hidden_state, model.get_output_embeddings()
    exact = head(hidden).log_softmax(-1)
    logits = {"fp8": thrud.linear(hidden, thrud.quantize_weight(head.weight.clone()))}
    thrud.enable(model, "bf16", tokenizer=tokenizer, lm_head="int8")
    logits["int8"], kl = head(hidden), {}
    for format, rounded in logits.items():
        kl[format] = (exact.exp() * (exact - rounded.log_softmax(-1))).sum(-1).mean().item()
        agreement = (exact.argmax(-1) == rounded.argmax(-1)).float().mean()
        print(f"\n{name}, {format}: KL {kl[format]:.2g}, top-1 agreement {agreement:.1%}")
    assert 0 < kl["int8"] < min(kl["fp8"] / 3, most_kl)
