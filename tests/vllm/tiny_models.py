"""Small random checkpoints, and what transformers makes of the tokens that vLLM generates."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 320
WIDTH = 192
IMAGE_WORDS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
VISION_START, IMAGE_PAD, VISION_END, VIDEO_PAD = range(VOCABULARY - 4, VOCABULARY)

# Weights this large make attention sharp enough for its faults to show in the output.
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}


def save(folder, config, *, edit=None, auto_class=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.bfloat16)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config.architectures = [type(model).__name__]
    if edit:
        edit(weights)
    _write(folder, config, weights)
    words = [f"t{i}" for i in range(VISION_START)] + IMAGE_WORDS
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(IMAGE_WORDS)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def _write(folder, config, weights):
    config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def enlarge_key_channels(weights):
    """Gives Qwen3 the outliers that only a calibration tames, and leaves its function alone."""
    for name, weight in weights.items():
        if name.endswith(("k_norm.weight", "q_norm.weight")):
            pair = 3 + 11 * int(name.split("layers.")[1].split(".")[0])
            weight[[pair, pair + len(weight) // 2]] *= 64 if "k_norm" in name else 1 / 64


def qwen3(folder, **changes):
    return save(folder, transformers.Qwen3Config(**SHAPE | changes), edit=enlarge_key_channels)


def with_softcap(folder):
    options = {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}
    config = transformers.Gemma2Config(**SHAPE | WINDOWED | options | {"tie_word_embeddings": True})
    return save(folder, config, edit=lambda weights: weights.pop("lm_head.weight"))


def raise_sinks(weights):
    for name in weights:
        if name.endswith("sinks"):
            weights[name].copy_(torch.linspace(1, 6, len(weights[name])))


def with_sinks(folder):
    options = {"attention_multiplier": 0.1, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = transformers.GraniteSWAConfig(**SHAPE | WINDOWED | options | {"head_dim": 64})
    return save(folder, config, edit=raise_sinks)


def with_fp8_scales(folder):
    """V lies far beyond e4m3's range, so its checkpoint scales are needed. Returns the model with
    them, and the same without for transformers."""

    def enlarge_values(weights):
        for name in weights:
            weights[name] *= {"v_proj": 2**12, "o_proj": 2**-12}.get(name.split(".")[-2], 1)

    plain = save(folder / "plain", transformers.Qwen3Config(**SHAPE), edit=enlarge_values)
    scaled = shutil.copytree(plain, folder / "scaled")
    weights = load_file(scaled / "model.safetensors")
    for layer in range(SHAPE["num_hidden_layers"]):
        weights[f"model.layers.{layer}.self_attn.k_scale"] = torch.tensor([[[0.02]], [[0.05]]])
        weights[f"model.layers.{layer}.self_attn.v_scale"] = torch.tensor([[[64.0]], [[200.0]]])
    save_file(weights, scaled / "model.safetensors")
    scheme = {"type": "float", "num_bits": 8, "strategy": "attn_head", "symmetric": True}
    quantization = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    config = json.loads((scaled / "config.json").read_text())
    config["quantization_config"] = quantization | {"kv_cache_scheme": scheme}
    (scaled / "config.json").write_text(json.dumps(config))
    return str(scaled), plain


def hybrid_with_vision(folder, *, mute_linear_attention):
    """Qwen3.5: linear and full attention, a vision tower and an MTP head."""
    layer_types = ["linear_attention", "full_attention"]
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text = SHAPE | linear | {"head_dim": 256, "layer_types": layer_types}
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    }
    tower = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text | {"num_hidden_layers": len(layer_types), "mtp_num_hidden_layers": 1},
        vision_config=tower | {"out_hidden_size": WIDTH, "initializer_range": 0.05},
        image_token_id=IMAGE_PAD,
        video_token_id=VIDEO_PAD,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
        tie_word_embeddings=False,
    )

    def add_mtp_head(weights):
        if mute_linear_attention:
            weights["model.language_model.layers.0.linear_attn.out_proj.weight"].zero_()
        last = f"model.language_model.layers.{len(layer_types) - 1}."
        for name in [name for name in weights if name.startswith(last)]:
            weights[name.replace(last, "mtp.layers.0.")] = weights[name].clone()
        weights["mtp.fc.weight"] = _random(WIDTH, 2 * WIDTH)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            weights[f"mtp.{norm}.weight"] = torch.zeros(WIDTH, dtype=torch.bfloat16)

    save(folder, config, edit=add_mtp_head, auto_class=transformers.AutoModelForImageTextToText)
    patches = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}}
    transformers.Qwen2VLImageProcessor(**patches).save_pretrained(folder)
    transformers.Qwen3VLVideoProcessor(**patches).save_pretrained(folder)
    return str(folder)


def _random(*shape, deviation=SHAPE["initializer_range"]):
    return torch.randn(shape, dtype=torch.bfloat16) * deviation


def _decoder_layers(config):
    torch.manual_seed(1)
    weights = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).state_dict()
    del weights["embed_tokens.weight"]
    return weights


def eagle_drafter(folder):
    config = transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": 1})
    weights, width = _decoder_layers(config), config.hidden_size
    weights["fc.weight"] = _random(width, 2 * width, deviation=config.initializer_range)
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    config.architectures = ["LlamaForCausalLM"]
    _write(folder, config, weights)
    return str(folder)


def dspark_drafter(folder, layers, **changes):
    options = {"mask_token_id": 5, "markov_rank": 16, "target_layer_ids": [0, 1], "block_size": 7}
    options |= {"num_hidden_layers": layers, "enable_confidence_head": True}
    config = transformers.Qwen3Config(**SHAPE | options | changes)
    torch.manual_seed(3)
    heads = {
        "confidence_head.proj.weight": _random(1, WIDTH),
        "confidence_head.proj.bias": _random(1),
        "markov_head.markov_w1.weight": _random(VOCABULARY, 16),
        "markov_head.markov_w2.weight": _random(VOCABULARY, 16),
    }
    _write_block_drafter(folder, config, "Qwen3DSparkModel", heads)
    return str(folder)


def dflash_drafter(folder, layers):
    options = {"mask_token_id": 5, "target_layer_ids": [0, 1]}
    config = transformers.Qwen3Config(
        **SHAPE | {"num_hidden_layers": layers}, dflash_config=options
    )
    _write_block_drafter(folder, config, "DFlashDraftModel", {})
    return str(folder)


def _write_block_drafter(folder, config, architecture, extra_weights):
    weights = _decoder_layers(config) | extra_weights
    weights["fc.weight"] = _random(WIDTH, 2 * WIDTH)
    weights["hidden_norm.weight"] = torch.ones(WIDTH, dtype=torch.bfloat16)
    enlarge_key_channels(weights)
    config.architectures = [architecture]
    _write(folder, config, weights)


def lora(folder, base):
    """Returns an adapter for the key and value projections, and the model with it merged in."""
    merged = shutil.copytree(base, folder / "merged")
    weights, adapter = load_file(merged / "model.safetensors"), {}
    torch.manual_seed(2)
    for name, weight in weights.items():
        if name.endswith(("k_proj.weight", "v_proj.weight")):
            down, up = _random(8, WIDTH) * 2, _random(len(weight), 8) * 2
            stem = "base_model.model." + name.removesuffix("weight")
            adapter |= {stem + "lora_A.weight": down, stem + "lora_B.weight": up}
            weight += up @ down
    save_file(weights, merged / "model.safetensors")
    (folder / "adapter").mkdir()
    save_file(adapter, folder / "adapter/adapter_model.safetensors")
    options = {"r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(options))
    return str(folder / "adapter"), str(merged)


def worst_gap(
    model, replies, *, auto_class=transformers.AutoModelForCausalLM, inputs=None, **changes
):
    """The worst reply's mean distance, in nats, from transformers' float32 log-probabilities."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    reference = auto_class.from_pretrained(model, **options, **changes)
    gaps = []
    for reply in replies:
        ids = torch.tensor([reply.prompt + reply.tokens])
        with torch.no_grad():
            logits = reference(ids, **(inputs(ids) if inputs else {})).logits[0]
        scores = logits[len(reply.prompt) - 1 : -1].log_softmax(dim=-1)
        expected = scores.gather(1, torch.tensor(reply.tokens)[:, None])[:, 0]
        gaps.append((expected - torch.tensor(reply.logprobs)).abs().mean())
    worst = torch.stack(gaps).max().item()
    print(f"gap to transformers: {worst:.4f}")
    return worst
