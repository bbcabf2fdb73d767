"""Each cache dtype, through chunked prefill, prefix hits, decode and their mixtures."""

import re

import engines
import pytest
import tiny_models
from tiny_models import worst_gap


def test_fp6_agrees_with_transformers(fp6_run, qwen3):
    run, _, _ = fp6_run
    assert any(reply.cached for reply in run.replies)
    assert worst_gap(qwen3, run.replies) < 0.1


@pytest.mark.parametrize(("format", "gap", "gain"), [("k6v4", 0.3, 1.56), ("int4", 0.4, 1.93)])
def test_four_bit_caches_agree_and_hold_more(in_vllm, qwen3, fp8_run, format, gap, gain):
    run = in_vllm(engines.generate, qwen3, kv_cache_dtype=f"thrud_{format}")
    assert f"{format} in 2 layers" in in_vllm.log
    assert ("int4 costs accuracy" in in_vllm.log) == (format == "int4")
    assert any(reply.cached for reply in run.replies)
    assert worst_gap(qwen3, run.replies) < gap
    assert run.cache_tokens / fp8_run[0].cache_tokens >= gain - 0.01


def test_auto_agrees_with_transformers_and_the_banner_can_be_hidden(in_vllm, qwen3):
    env = {"THRUD_BANNER": "0", "VLLM_KV_CACHE_LAYOUT": "NHD"}
    run = in_vllm(engines.generate, qwen3, attention_backend="THRUD", env=env)
    assert worst_gap(qwen3, run.replies) < 0.04
    assert not re.search(r"\] Thrud \d", in_vllm.log)


@pytest.fixture(scope="module")
def fp8_run(in_vllm, tmp_path_factory):
    scaled, plain = tiny_models.with_fp8_scales(tmp_path_factory.mktemp("fp8"))
    return in_vllm(engines.generate, scaled, **engines.FP6 | {"kv_cache_dtype": "fp8"}), plain


def test_fp8_uses_the_checkpoints_scales(fp8_run):
    run, plain = fp8_run
    assert worst_gap(plain, run.replies) < 0.1


def test_vllm_counts_more_tokens_in_fp6(fp6_run, fp8_run):
    assert fp6_run[0].cache_tokens / fp8_run[0].cache_tokens >= 1.30


@pytest.mark.skipif(not engines.ON_GPU, reason="vLLM measures and extends its cache on a GPU only")
@pytest.mark.parametrize("extensible", [True, False])
def test_a_cache_that_vllm_sizes_itself(in_vllm, qwen3, extensible):
    sizing = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3}
    sizing["enable_extensible_kv_cache"] = extensible
    run = in_vllm(engines.generate, qwen3, **sizing, **engines.FP6)
    assert in_vllm.log.count(f"cache       {run.cache_tokens:,} tokens") == 1
    assert worst_gap(qwen3, run.replies) < 0.1


def test_the_banner_appears_once_with_vllms_own_count(fp6_run):
    run, log, _ = fp6_run
    assert len(re.findall(r"\] Thrud \d", log)) == 1
    for row in (
        r"device +\S",
        r"kernel +\S.*d128",
        r"format +fp6 in 2 layers",
        rf"cache +{run.cache_tokens:,} tokens.* 1\.31 times fp8's and 2\.61 times bf16's",
        r"calibration fitted at start-up",
        r"fallback +none",
    ):
        assert re.search(row, log), row
