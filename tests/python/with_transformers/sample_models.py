"""The models that these tests run: small random ones, and real ones from the hub."""

import os
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

DATA = Path(__file__).parent / "data"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCAB = 256
WINDOW = 20
CHUNK = 16

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,  # Large enough for attention to be far from uniform.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "qwen3": {"head_dim": 128},
    "qwen3_5_text": {
        "head_dim": 256,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "gemma2": {
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 16,
        "tie_word_embeddings": False,
    },
    # Every expert is used, so that rounding cannot change which ones are.
    "gpt_oss": {
        "sliding_window": WINDOW,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131072,
    },
}


_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
# Those whose caches are built in other ways, which fewer tests run.
RARER_FAMILIES = {
    "mistral": {"sliding_window": WINDOW},
    "falcon_h1": {"mamba_d_ssm": 64, **_MAMBA},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 8,
        "activation_sparsity_pattern": [0.0] * 4,
    },
}
# Those with rarer head dims.
HEAD_FAMILIES = {
    "phi": {"head_dim": 80, "hidden_size": 160, "num_attention_heads": 2},
    "phi3": {"head_dim": 96},
    "mimo_v2_flash": {
        "head_dim": 192,
        "v_head_dim": 128,
        "num_key_value_heads": 1,  # Its window layers have twice as many.
        "sliding_window": WINDOW,
        "mlp_layer_types": ["dense", "dense"],
    },
    # Its full-attention layers have a head dim of 512.
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": WINDOW,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
    },
}
_LLAMA4 = {"attention_chunk_size": CHUNK, "no_rope_layers": [1, 0]}
_LLAMA4 |= {"num_local_experts": 1, "intermediate_size_mlp": 64}
_SETTINGS = FAMILIES | RARER_FAMILIES | HEAD_FAMILIES | {"llama4_text": _LLAMA4}


def random_model(family, *, seed=0, **settings):
    """A float32 model on transformers' plain ("eager") attention, the same for the same seed."""
    settings = {**_COMMON, **_SETTINGS.get(family, {}), **settings}
    if family == "falcon":  # Its config works this out, and cannot be told it.
        del settings["head_dim"]
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=2.0)
        elif family == "gemma4_text" and name.endswith("q_norm.weight"):
            # The model has no softmax scale, and learns one here.
            torch.nn.init.constant_(parameter, len(parameter) ** -0.5)
    return model.eval()


def hub_model(name, **settings):
    """A float32 model and its tokenizer. Skips the test only where downloads are switched off."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, **settings
        )
    except OSError:
        if os.environ.get("HF_HUB_OFFLINE") == "1":
            pytest.skip(f"{name} is not on this machine, and HF_HUB_OFFLINE is set")
        raise
    return model, transformers.AutoTokenizer.from_pretrained(name)


def random_ids(rows, tokens, *, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCAB, (rows, tokens), generator=generator).to(device)


def cache_of(outputs):
    """transformers has called this field both `past_key_values` and `cache`."""
    return next(value for value in outputs.values() if isinstance(value, transformers.Cache))


def passing(cache):
    """The keyword argument that gives a model this cache."""
    fields = transformers.modeling_outputs.CausalLMOutputWithPast.__dataclass_fields__
    return {"cache" if "cache" in fields else "past_key_values": cache}


def error(actual, expected):
    """The largest relative L2 error of any one token's vector."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    assert actual.shape == expected.shape
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
