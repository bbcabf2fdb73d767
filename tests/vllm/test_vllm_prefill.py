"""The dense route in vLLM: whole engines, and the arguments that FlashAttention-4 is given."""

import re

import child
import engines
import flash_attention_4
import prefill_audit
import pytest
import tiny_models
from engines import FP6, ON_GPU
from tiny_models import worst_gap

DENSE = {"THRUD_PREFILL": "dense"}

LAYERS = [
    ("fp6", (24, 4, 256), {}),
    ("fp6", (32, 8, 128), {}),
    ("fp6", (16, 2, 64), {"window": 128, "has_sinks": True}),
    ("fp8", (8, 4, 256), {"window": 4096, "softcap": 50.0}),
    ("bf16", (24, 4, 256), {}),
]


@pytest.mark.parametrize("capability", [100, 110])
def test_flash_attention_4_takes_our_calls_and_compiles_only_at_start_up(in_vllm, capability):
    assert in_vllm(flash_attention_4.kernels_of, capability, LAYERS) == [
        ("FlashAttention-4", 2, 0),  # A causal kernel, and one for the earlier slabs.
        ("FlashAttention-4", 2, 0),
        ("FlashAttention-4", 1, 0),
        ("FlashAttention-4", 1, 0),
        ("FlashAttention-4 on the pages", 1, 0),
    ]


def test_chunks_prefix_hits_and_a_drafter_on_the_dense_route(in_vllm, qwen3):
    speculation = {"method": "draft_model", "model": qwen3, "num_speculative_tokens": 3}
    run, differences, shares = in_vllm(
        prefill_audit.generate, qwen3, speculative_config=speculation, env=DENSE, **FP6
    )
    assert re.search(r"prefill +(Flash|PyTorch).*, as THRUD_PREFILL asks", in_vllm.log)
    assert any(reply.cached for reply in run.replies)
    assert worst_gap(qwen3, run.replies) < 0.1
    assert len(differences) == 4
    assert max(differences.values()) < 0.01
    assert not ON_GPU or set(shares) == {1}  # The CPU platform does not measure.


@pytest.mark.skipif(not ON_GPU, reason="PyTorch's kernel for the CPU has no window")
def test_sinks_and_a_window_layer_left_in_bf16_on_the_dense_route(in_vllm, tmp_path):
    model = tiny_models.with_sinks(tmp_path)
    options = {"kv_cache_dtype_skip_layers": ["sliding_window"], **FP6}
    run, differences, _ = in_vllm(prefill_audit.generate, model, env=DENSE, **options)
    assert "on the pages" in in_vllm.log
    assert worst_gap(model, run.replies) < 0.1
    assert len(differences) == 2
    assert max(differences.values()) < 0.01


def test_an_unknown_route_stops_start_up(in_vllm, qwen3):
    with pytest.raises(child.Stopped, match="THRUD_PREFILL is 'flash'"):
        in_vllm(engines.configure, qwen3, env={"THRUD_PREFILL": "flash"}, **FP6)
