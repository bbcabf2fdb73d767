"""Asks vLLM's planner about models of real size. Only configs and attention layers are built."""

import copy
import json
from typing import NamedTuple
from unittest import mock

import torch

MEMORY = 100 * 2**30
CONTEXT = 200 * 1024

# The shapes of Qwen3-8B and Qwen3.5-27B, and one with five windows to a full layer.
DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 262144,
    "dtype": "bfloat16",
}
HYBRID = DENSE | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "vocab_size": 248320,
}
WINDOWED = DENSE | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "use_sliding_window": True,
    "sliding_window": 1024,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 6,
}

# Gemma 4 31B, and an E4B, whose last layers read earlier ones' K and V.
GEMMA_4 = DENSE | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "num_hidden_layers": 60,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
}
GEMMA_4_SHARING = GEMMA_4 | {
    "num_hidden_layers": 42,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 18,
    "sliding_window": 512,
    "layer_types": GEMMA_4["layer_types"][:42],
}
MIMO = DENSE | {
    "architectures": ["MiMoV2FlashForCausalLM"],
    "model_type": "mimo_v2_flash",
    "num_hidden_layers": 48,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "swa_num_key_value_heads": 8,
    "head_dim": 192,
    "v_head_dim": 128,
    "sliding_window": 128,
    "layer_types": GEMMA_4["layer_types"][:48],
}
MODELS = {
    "dense": DENSE,
    "hybrid": HYBRID,
    "windowed": WINDOWED,
    "Gemma 4": GEMMA_4,
    "Gemma 4, sharing": GEMMA_4_SHARING,
    "MiMo": MIMO,
    "d96": DENSE | {"head_dim": 96},
    "d144": DENSE | {"head_dim": 144},
}

_BLOCKS = {"num_hidden_layers": 5, "mask_token_id": 5, "target_layer_ids": [0, 1]}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 2048}
_DSPARK = _BLOCKS | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 16, "block_size": 7}
_EAGLE = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
DRAFTERS = {  # The method, and the drafter's config where it has its own.
    "ngram": ("ngram", None),
    "mtp": ("mtp", None),
    "eagle": ("eagle", _EAGLE),
    "eagle d96": ("eagle", _EAGLE | {"head_dim": 96}),
    "draft model": ("draft_model", {"num_hidden_layers": 28}),
    "draft model d64": ("draft_model", {"num_hidden_layers": 16, "head_dim": 64}),
    "dflash": (
        "dflash",
        _BLOCKS | {"architectures": ["DFlashDraftModel"], "dflash_config": _BLOCKS},
    ),
    "dspark": ("dspark", _DSPARK),
    "dspark, windowed": ("dspark", _DSPARK | _WINDOWS | {"layer_types": ["sliding_attention"] * 5}),
}


class Case(NamedTuple):
    model: str
    drafter: str | None
    dtype: str
    drafter_dtype: str | None = None
    skip: str | None = None
    context: int = CONTEXT
    block_size: int = 64
    exact_pages: bool = False  # Without the padding that makes pages divide evenly.


class Answer(NamedTuple):
    tokens: int
    hit_tokens: int
    banner_gain: float = 0  # Over plain fp8.
    warnings: str = ""


def save(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def ask(folder, cases, banners=()):
    """Each case's answer, or the words that refuse it. Those in `banners` get Thrud's words too."""
    from vllm.platforms import Platform, current_platform

    torch.set_default_dtype(torch.bfloat16)
    configs, answers = {}, {}
    # The CPU platform has a shorter rule of its own.
    as_on_a_gpu = Platform.update_block_size_for_backend
    with mock.patch.object(type(current_platform), as_on_a_gpu.__name__, as_on_a_gpu):
        for case in cases:
            if case[:2] not in configs:
                configs[case[:2]] = _configure(folder, case.model, case.drafter)
            try:
                answers[case] = _answer(_build(configs[case[:2]], case), case in banners)
            except ValueError as error:
                answers[case] = str(error)
            mock.patch.stopall()
    return answers


def _configure(folder, model, drafter):
    from vllm import EngineArgs

    speculation = None
    if drafter:
        method, own = DRAFTERS[drafter]
        speculation = {"method": method, "num_speculative_tokens": 7 if method == "dspark" else 3}
        if own:
            shared = {name: MODELS[model][name] for name in ("hidden_size", "vocab_size")}
            speculation["model"] = save(folder / "drafter", DENSE | shared | own)
    return EngineArgs(
        save(folder / model, MODELS[model]),
        skip_tokenizer_init=True,
        attention_backend="THRUD",
        max_model_len=CONTEXT,
        max_num_batched_tokens=8192,
        enable_prefix_caching=True,
        speculative_config=speculation,
    ).create_engine_config()


def _build(base, case):
    """What a worker has once it has loaded the model."""
    from vllm.config import set_current_vllm_config

    from thrud.integrations.vllm import configuration, pages, selection

    config = copy.copy(base)
    for part in ("cache_config", "compilation_config", "model_config", "speculative_config"):
        setattr(config, part, copy.copy(getattr(base, part)))
    cache, speculation = config.cache_config, config.speculative_config
    cache.cache_dtype, cache.block_size = case.dtype, case.block_size
    cache.user_specified_block_size = True
    cache.kv_cache_dtype_skip_layers = [case.skip] if case.skip else []
    config.model_config.max_model_len = case.context
    config.compilation_config.static_forward_context = {}
    config.scheduler_config.async_scheduling = True
    if speculation:
        speculation.kv_cache_dtype = case.drafter_dtype
    configuration.configure(config)
    if case.exact_pages:
        mock.patch.object(pages, "_evens_out_pages", return_value=False).start()
    selection.install()

    with set_current_vllm_config(config):
        _add_layers(config, config.model_config, cache)
        if case.drafter not in (None, "ngram"):
            own = copy.copy(cache)
            own.cache_dtype = case.drafter_dtype or case.dtype
            _add_layers(config, speculation.draft_model_config, own, draft=True)
    return config


def _add_layers(config, model, cache, *, draft=False):
    from vllm.model_executor.layers.attention import Attention

    text, layers = model.hf_text_config, config.compilation_config.static_forward_context
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    if draft and config.speculative_config.method == "mtp":
        kinds = ["full_attention"]
    first_sharing = len(kinds) - getattr(text, "num_kv_shared_layers", 0)
    owners = {}  # The last layer of each kind that has K and V of its own.
    for index, kind in enumerate(kinds):
        name = f"layers.{len(layers)}"
        if kind == "linear_attention":
            layers[name] = _state_layer(config)
            continue
        window = text.sliding_window if kind == "sliding_attention" else None
        own = text.per_layer_config[index]
        kv_heads = getattr(own, "swa_num_key_value_heads", None) if window else None
        if index < first_sharing:
            owners[kind] = name
        Attention(
            *(own.num_attention_heads, own.head_dim, 1.0, kv_heads or own.num_key_value_heads),
            head_size_v=getattr(own, "v_head_dim", None),
            cache_config=cache,
            per_layer_sliding_window=window,
            prefix=name,
            kv_sharing_target_layer_name=None if index < first_sharing else owners[kind],
        ).is_draft_layer = draft


def _state_layer(config):
    """The cache's side of a Qwen3.5 linear-attention layer, as on a GPU."""
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.model_executor.models.qwen3_5 import Qwen3_5ForCausalLM as Model
    from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

    class StateLayer(MambaBase):
        mamba_type = MambaAttentionBackendEnum.GDN_ATTN
        kv_sharing_target_layer_name = None

        def get_state_shape(self):
            return Model.get_mamba_state_shape_from_config(config)

        def get_state_dtype(self):
            return Model.get_mamba_state_dtype_from_config(config)

        def get_cache_checkpoint_alignment(self):
            return 64

    return StateLayer()


def _answer(config, banner):
    """The steps of an engine's start."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.core import kv_cache_planning, kv_cache_utils
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    from thrud.integrations.vllm import capacity

    config.cache_config.kv_cache_layout = "LBHNC"
    unsized = copy.copy(config.cache_config)
    current_platform.update_block_size_for_backend(config)
    with set_current_vllm_config(config):
        layers = [get_kv_cache_layer_configs(config)]
    groups = kv_cache_planning.get_global_kv_cache_groups(config, layers)
    (plan,) = kv_cache_planning.get_kv_cache_configs(config, layers, [MEMORY], groups)
    tokens, _ = kv_cache_utils.get_kv_cache_capacity(config, plan)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
    hit_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(plan, config, *sizes)
    if not banner:
        return Answer(tokens, hit_tokens)
    plans = capacity.compare(config, unsized)
    warnings = " ".join(capacity.shortfalls(config, plans))
    return Answer(tokens, hit_tokens, plans.gain(plans.fp8), warnings)
