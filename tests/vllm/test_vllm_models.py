"""Kinds of attention layer, on fp6."""

import engines
import numpy as np
import PIL.Image
import pytest
import tiny_models
import transformers
from engines import FP6, ON_GPU
from tiny_models import IMAGE_PAD, VISION_END, VISION_START, worst_gap


def test_softcap_and_a_window_layer_left_in_bf16(in_vllm, tmp_path):
    model = tiny_models.with_softcap(tmp_path)
    run = in_vllm(engines.generate, model, kv_cache_dtype_skip_layers=["sliding_window"], **FP6)
    assert "bf16 in 1 layer, fp6 in 1 layer" in in_vllm.log
    assert worst_gap(model, run.replies) < 0.1


def test_sinks_and_a_packed_window_layer_with_ngram_drafts(in_vllm, tmp_path):
    model = tiny_models.with_sinks(tmp_path)
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    run = in_vllm(engines.generate, model, block_size=48, speculative_config=speculation, **FP6)
    assert run.drafted
    assert worst_gap(model, run.replies) < 0.1


def test_a_hybrid_with_an_image_and_its_mtp_head(in_vllm, tmp_path):
    model = tiny_models.hybrid_with_vision(tmp_path, mute_linear_attention=not ON_GPU)
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (160, 224, 3), np.uint8))
    options = {
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        "block_size": 48,  # vLLM multiplies it until a page holds a linear-attention state.
        "mm_encoder_attn_backend": "TORCH_SDPA",
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 3},
        "additional_config": {"gdn_prefill_backend": "triton"},
    }
    if ON_GPU:
        options["compilation_config"] = {"custom_ops": ["none"]}  # vLLM's default graphs.
    prompt = [20, 21, VISION_START, IMAGE_PAD, VISION_END, 22, 23, 24]
    seen, text = in_vllm(engines.describe_image, model, image, prompt, **options, **FP6)
    assert text.drafted
    assert text.block_size > 48
    assert "fp6 in 2 layers" in in_vllm.log

    def gap(picture):
        pixels = transformers.AutoImageProcessor.from_pretrained(model)(
            picture, return_tensors="pt"
        )
        return worst_gap(
            model,
            seen.replies,
            auto_class=transformers.AutoModelForImageTextToText,
            inputs=lambda ids: {**pixels, "mm_token_type_ids": (ids == IMAGE_PAD).int()},
        )

    assert gap(image) < 0.15
    assert gap(image.rotate(180)) > 0.3, "the reply does not depend on the image"
    text_only = transformers.AutoModelForImageTextToText
    assert worst_gap(model, text.replies, auto_class=text_only) < 0.15


def test_a_hybrid_keeps_its_prefix_cache_beside_a_drafter_of_another_head_size(in_vllm, tmp_path):
    model = tiny_models.hybrid_with_vision(tmp_path / "model", mute_linear_attention=not ON_GPU)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    drafter = tiny_models.dspark_drafter(tmp_path / "drafter", layers=1, **heads)
    options = {
        "language_model_only": True,
        "block_size": 16,
        "speculative_config": {"method": "dspark", "model": drafter, "num_speculative_tokens": 7},
        "additional_config": {"gdn_prefill_backend": "triton"},
    }
    prompt = engines.prompt_rounds(900)[1][0]
    run = in_vllm(engines.generate, model, rounds=[[prompt], [prompt]], **options, **FP6)
    assert run.replies[1].cached >= 900 - 2 * run.block_size > 400
    assert worst_gap(model, run.replies, auto_class=transformers.AutoModelForImageTextToText) < 0.15


@pytest.mark.skipif(not ON_GPU, reason="no stock backend runs on this CPU set-up")
def test_another_head_size_is_served_by_a_stock_backend(in_vllm, tmp_path):
    model = tiny_models.qwen3(tmp_path, head_dim=72)
    env = {"THRUD_FALLBACK": "TRITON_ATTN"}
    run = in_vllm(engines.generate, model, attention_backend="THRUD", env=env)
    assert in_vllm.log.count("Thrud cannot serve head size 72") == 1
    assert "TRITON_ATTN in 2 layers" in in_vllm.log
    assert worst_gap(model, run.replies) < 0.04
