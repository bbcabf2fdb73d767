"""Packed formats against stock fp8, by KL from the float32 model. `pytest -s` prints it."""

import functools

import pytest
import torch
from sample_models import DATA, SMOLLM2, hub_model, transformers
from torch.nn import functional

import thrud
from thrud._core.arguments import forced_platform

TOKENS = 400
STARTS = (0, 90_000)
TEXTS = ("prose", "code")
OUTLIER_CHANNELS = (3, 17, 30)  # And the three that RoPE pairs with them.
VALUE_OUTLIER_CHANNELS = (3, 40)
OUTLIER_GAIN = 50

# The most that a format's KL may be, over stock fp8's, with texts and positions summed.
LIMITS = {"fp6": 0.35, "k6v4": 0.8, "int4": 5.5}


class RoundedOnce(torch.overrides.TorchFunctionMode):
    """Computes in float64 whatever each processor would round in its own way."""

    FUNCTIONS = frozenset(
        {functional.linear, functional.silu, functional.scaled_dot_product_attention}
        | {torch.rsqrt, torch.Tensor.mean, torch.Tensor.cos, torch.Tensor.sin}
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in self.FUNCTIONS:
            return function(*args, **kwargs or {})
        wide = (x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args)
        return function(*wide, **kwargs or {}).float()


@pytest.fixture(scope="module", autouse=True)
def the_same_on_every_processor():
    """A last bit can flip a code in the cache, which flips more, and moves a ratio by a tenth."""
    has_avx2 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with RoundedOnce(), forced_platform("avx2" if has_avx2 else None):
        yield
    torch.set_num_threads(threads)


def stock_fp8_attention(module, query, key, value, *args, **options):
    """K and V rounded to e4m3 at scale 1, in plain PyTorch."""
    key, value = (x.clamp(-448, 448).to(torch.float8_e4m3fn).float() for x in (key, value))
    return transformers.AttentionInterface()["sdpa"](module, query, key, value, *args, **options)


@torch.no_grad()
def add_outliers(model):
    """Scales K channels up and q's down, which leaves the model's function as it was."""
    gain = torch.ones(2, 32)
    gain[:, OUTLIER_CHANNELS] = OUTLIER_GAIN
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.unflatten(0, (-1, 64)).mul_(gain.view(64, 1))
        layer.self_attn.q_proj.weight.unflatten(0, (-1, 64)).div_(gain.view(64, 1))


@torch.no_grad()
def add_value_outliers(model):
    """Scales two V channels of every head up, and the columns that read them down."""
    gain = torch.ones(64)
    gain[list(VALUE_OUTLIER_CHANNELS)] = OUTLIER_GAIN
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.unflatten(0, (-1, 64)).mul_(gain.view(64, 1))
        layer.self_attn.o_proj.weight.unflatten(1, (-1, 64)).div_(gain)


@torch.no_grad()
def log_probabilities(model, tokenizer):
    for text in TEXTS:
        token_ids = torch.tensor([tokenizer.encode((DATA / f"{text}.txt").read_text())[:TOKENS]])
        assert token_ids.shape[1] == TOKENS
        for start in STARTS:
            positions = torch.arange(start, start + TOKENS)[None]
            yield (text, start), model(token_ids, position_ids=positions).logits[0].log_softmax(-1)


def mean_kl(exact, model, tokenizer):
    return {
        case: (exact[case].exp() * (exact[case] - rounded)).sum(-1).mean().item()
        for case, rounded in log_probabilities(model, tokenizer)
    }


@pytest.fixture(scope="module")
def exact():
    return dict(log_probabilities(*hub_model(SMOLLM2, max_position_embeddings=131072)))


def altered_model(alter, **settings):
    model, tokenizer = hub_model(SMOLLM2, max_position_embeddings=131072, **settings)
    if alter:
        alter(model)
    return model, tokenizer


@pytest.fixture(scope="module")
def packed_kl(exact):
    """Each format's KL on an altered model. It is measured once, for all tests."""

    @functools.cache
    def measure(alter):
        model, tokenizer = altered_model(alter)
        return {name: mean_kl(exact, thrud.enable(model, name), tokenizer) for name in LIMITS}

    return measure


def test_outliers_in_v_cost_each_format_under_a_fifth(packed_kl):
    for name in LIMITS:
        plain, planted = (sum(packed_kl(x)[name].values()) for x in (None, add_value_outliers))
        print(f"\n{name}: {planted / plain:.3f} times the KL without outliers")
        assert planted == pytest.approx(plain, rel=0.2), name
        assert planted != plain


@pytest.mark.parametrize("alter", [None, add_outliers], ids=["plain", "outliers"])
def test_kl_over_stock_fp8s_is_within_each_formats_limit(exact, packed_kl, alter):
    transformers.AttentionInterface.register("stock_fp8", stock_fp8_attention)
    fp8 = mean_kl(exact, *altered_model(alter, attn_implementation="stock_fp8"))
    assert max(fp8.values()) < 0.1, "the outliers have changed the model's function"
    kl = packed_kl(alter)
    ratios = {name: sum(kl[name].values()) / sum(fp8.values()) for name in LIMITS}

    for case in exact:
        figures = ", ".join(f"{name} {kl[name][case]:.4f}" for name in LIMITS)
        print(f"\n{case}: fp8 {fp8[case]:.4f}, {figures}")
    print("over fp8's:", ", ".join(f"{name} {ratio:.3f}" for name, ratio in ratios.items()))
    for name, limit in LIMITS.items():
        assert 0 < ratios[name] <= limit, name
    for case in exact:
        assert kl["fp6"][case] <= 0.8 * fp8[case], case
