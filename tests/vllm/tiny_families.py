"""Small random checkpoints of families whose heads or masks are unusual."""

import transformers
from tiny_models import (
    IMAGE_PAD,
    IMAGE_WORDS,
    SHAPE,
    VIDEO_PAD,
    VISION_END,
    VISION_START,
    WINDOWED,
    raise_sinks,
    save,
)

IMAGE_TOKENS = 70  # The fewest that Gemma 4's processor allows, and more than the window.
CHUNK = 128
VALUE_OUTLIERS = [5, 90]

# vLLM reads MiMo's own names for what transformers calls otherwise.
MIMO_IN_VLLM = {
    "hybrid_layer_pattern": [1, 0],
    "sliding_window_size": WINDOWED["sliding_window"],
    "sliding_window": WINDOWED["sliding_window"],
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "add_swa_attention_sink_bias": True,
    "rope_theta": 5e6,
    "swa_rope_theta": 1e4,
    "partial_rotary_factor": 0.334,
    "layernorm_epsilon": 1e-5,
}


def gemma4(folder):
    """With a vision tower, d256 windows beside d512 layers, and two that share K and V."""

    def soften(weights):  # Gemma 4 does not scale its logits.
        for name in weights:
            if name.endswith("q_norm.weight") and "language_model" in name:
                weights[name] *= 0.08

    text = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": WINDOWED["layer_types"] * 2,
        "num_attention_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    }
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 256}
    config = transformers.Gemma4Config(
        text_config=SHAPE | WINDOWED | text,
        vision_config=tower | {"default_output_length": IMAGE_TOKENS, "initializer_range": 0.1},
        boi_token_id=VISION_START,
        image_token_id=IMAGE_PAD,
        eoi_token_id=VISION_END,
        video_token_id=VIDEO_PAD,
        initializer_range=SHAPE["initializer_range"],
        tie_word_embeddings=False,
    )
    save(folder, config, edit=soften, auto_class=transformers.AutoModelForImageTextToText)
    names = dict(zip(("boi_token", "image_token", "eoi_token"), IMAGE_WORDS, strict=False))
    names |= {"boa_token": "t300", "audio_token": "t301", "eoa_token": "t302"}
    transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=IMAGE_TOKENS),
        transformers.AutoTokenizer.from_pretrained(
            folder, pad_token="t0", extra_special_tokens=names
        ),
        transformers.Gemma4VideoProcessor(),
        image_seq_length=IMAGE_TOKENS,
    ).save_pretrained(folder)
    return str(folder)


def phi3_mini(folder):
    shape = {name: value for name, value in SHAPE.items() if name != "head_dim"}
    return save(folder, transformers.Phi3Config(**shape | {"num_attention_heads": 2}))


def mimo(folder):
    """Keys of 192 and values of 128, with sinks. Two channels of one KV head's values are
    far larger than the rest, which leaves the model's function alone."""

    def edit(weights):
        raise_sinks(weights)
        layer = "model.layers.1.self_attn."
        weights[layer + "v_proj.weight"].unflatten(0, (2, -1))[0, VALUE_OUTLIERS] *= 256
        weights[layer + "o_proj.weight"].unflatten(1, (4, -1))[:, :2, VALUE_OUTLIERS] /= 256
        sinks = "model.layers.0.self_attn.sinks"
        weights[sinks.replace("sinks", "attention_sink_bias")] = weights.pop(sinks)

    heads = {"num_attention_heads": 4, "head_dim": 192, "v_head_dim": 128}
    config = transformers.MiMoV2FlashConfig(
        **SHAPE | WINDOWED | heads, mlp_layer_types=["dense"] * 2
    )
    return save(folder, config, edit=edit)


def bloom(folder):
    shape = {name: SHAPE[name] for name in ("vocab_size", "initializer_range")}
    config = transformers.BloomConfig(**shape, hidden_size=320, n_layer=2, n_head=4)  # d80.
    return save(folder, config, edit=lambda weights: weights.pop("lm_head.weight"))


def llama4(folder):
    """A chunked layer and a full one, without experts."""
    options = {
        "attention_chunk_size": CHUNK,
        "no_rope_layers": [1, 0],
        "interleave_moe_layer_step": 3,
        "intermediate_size_mlp": 256,
    }
    return save(folder, transformers.Llama4TextConfig(**SHAPE | options))
