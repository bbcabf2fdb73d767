"""Each row of docs/models.md, on a tiny random model of that type and head size."""

import re
from pathlib import Path

import pytest
import torch
from sample_models import cache_of, random_ids, transformers

import thrud
from thrud.tools.plan import plan

PAGE = Path(__file__).parents[3] / "docs/models.md"
ROWS = re.findall(
    r"^\| (?!model )(.+?) \| `(\w+)` \|(.*?)\| (\w+) \| (\w+) \|(.*)\|$", PAGE.read_text(), re.M
)

SHRUNK = {  # Each applies where the config has such a setting.
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 256),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 2),
    **dict.fromkeys(["num_experts_per_tok", "n_group", "topk_group", "n_groups"], 1),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"], 16),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads"], 2),
    **dict.fromkeys(["mamba_n_heads", "mamba_d_state", "ssm_state_size", "mamba_chunk_size"], 8),
    **dict.fromkeys(["sliding_window", "attention_chunk_size"], 16),
    "depth": 1,
    "num_global_layers": 1,
    "num_kv_shared_layers": 0,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
NEEDED = {  # For two layers to show each kind that the model has.
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": HYBRID,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"no_rope_layer_interval": 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},  # Its window layers have twice as many.
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron_h": {"layers_block_type": HYBRID["layer_types"]},
    "qwen3_5_moe_text": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID,
}


def shrunk(config, **settings):
    usual = config.to_dict()
    small = {name: value for name, value in SHRUNK.items() if usual.get(name) is not None}
    return {
        "model_type": config.model_type,
        **small,
        **settings,
        **NEEDED.get(config.model_type, {}),
    }


def tiny_config(model_type, head_dim):
    usual = transformers.AutoConfig.for_model(model_type)
    text = usual.get_text_config()
    sizes = {"hidden_size": 2 * head_dim}
    if "head_dim" in text.to_dict():
        sizes["head_dim"] = head_dim
    if text is usual:
        return transformers.AutoConfig.for_model(**shrunk(usual, **sizes))
    vision = shrunk(usual.vision_config, hidden_size=32, num_heads=2, attention_heads=2)
    return type(usual)(text_config=shrunk(text, **sizes), vision_config=vision)


def in_vllm(report):
    if report.served:
        return "yes"
    return "partly" if report.command else "no"


def in_transformers(config, reason):
    """The answer, and if it is yes, the bytes a token in the layers that grow."""
    has_images = hasattr(config, "vision_config")
    auto = (
        transformers.AutoModelForImageTextToText
        if has_images
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    try:
        thrud.enable(model, "fp8")
    except thrud.UnsupportedError as error:
        assert str(error).endswith(f": it has {reason}")  # noqa: PT017
        return "no", None
    with torch.no_grad():
        layers = cache_of(model(input_ids=random_ids(1, 20) % 200, use_cache=True)).layers
    growing = [x.pages for x in layers if getattr(x, "pages", None) and not x.sliding_window]
    return "yes", sum(pages.data[0].nbytes // pages.page_size for pages in growing)


def test_every_row_is_read():
    assert len(ROWS) == len(re.findall(r"\| `\w+` \|", PAGE.read_text())) - 1 > 40


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_a_row_is_true(row, tmp_path):
    _, model_type, head_dim, vllm_answer, transformers_answer, reason = map(str.strip, row)
    config = tiny_config(model_type, int(re.match(r"\d*", head_dim)[0] or 64))
    config.save_pretrained(tmp_path)
    report = plan(str(tmp_path), gpu="H100")
    assert in_vllm(report) == vllm_answer
    assert all(layers.obstacle.startswith(reason) for layers in report.layers if layers.obstacle)
    assert bool(reason) == ({vllm_answer, transformers_answer} != {"yes"})

    answer, token_bytes = in_transformers(config, reason)
    assert answer == transformers_answer
    if answer == "yes":
        assert report.bytes_per_token["fp8"] == token_bytes
