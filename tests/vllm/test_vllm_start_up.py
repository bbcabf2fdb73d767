"""Registration, fallback and every refusal."""

import re

import engines
import pytest
import start_up
import transformers
from child import Stopped
from engines import FP6

LIGHT_MODULES = [
    *(f"thrud._files{part}" for part in ("", ".mjolnir", ".mjolnir.names")),
    *(f"thrud.integrations{part}" for part in ("", ".vllm", ".vllm.mjolnir", ".vllm.settings")),
]
SERVED = "plain", "ALiBi", "d96", "d192/128"
UNSERVED = "head size 72", "encoder attention"
QWEN4_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 64, "compress_ratio": 4}
SQUARE_ROOT = "ALiBi that grows with the square root"


def test_registering_can_be_repeated_and_imports_next_to_nothing(in_vllm):
    assert in_vllm(start_up.load_plugins) == ((True, True), LIGHT_MODULES)


def test_it_can_be_disabled(in_vllm):
    names, _ = in_vllm(start_up.load_plugins, env={"THRUD_DISABLE": "1"})
    assert names == (False, False)


def test_an_engine_that_does_not_select_it_is_left_alone(in_vllm, qwen3):
    backend, untouched, modules = in_vllm(start_up.start_unselected, qwen3)
    assert backend != "THRUD"
    assert untouched
    assert modules == LIGHT_MODULES


@pytest.mark.parametrize(
    ("argv", "options"),
    [(["vllm", "serve", "--attention-backend=thrud"], {}), (["script.py"], FP6)],
    ids=["command line", "Python"],
)
def test_an_old_vllm_stops_with_the_reason(in_vllm, qwen3, argv, options):
    with pytest.raises(Stopped, match=r"needs vLLM 0\.33 or later, but this is 0\.32\.1"):
        in_vllm(start_up.on_old_vllm, qwen3, argv, **options)


def test_an_old_vllm_still_runs_without_thrud(in_vllm, qwen3):
    assert in_vllm(start_up.on_old_vllm, qwen3, ["vllm", "serve", "thrud"]) == [None, None]


def test_a_build_without_code_for_the_device_stops(in_vllm, qwen3):
    with pytest.raises(Stopped, match=r"(?s)no code for sm_75.*--attention-backend"):
        in_vllm(start_up.start_without_kernels, qwen3, attention_backend="THRUD")


def test_a_standard_dtype_falls_back_with_one_warning_a_reason(in_vllm, qwen3):
    outcomes = in_vllm(start_up.build_layers, qwen3, attention_backend="THRUD")
    assert {outcomes[kind] for kind in SERVED} == {"THRUD"}
    for kind in UNSERVED:
        assert f"so those layers use {outcomes[kind]}." in in_vllm.log
    for kind in (*UNSERVED, SQUARE_ROOT):
        assert in_vllm.log.count(f"Thrud cannot serve {kind}") == 1
    assert re.search("value head size 72.*no fallback", outcomes["value head size 72"])


def test_a_packed_dtype_stops_with_the_reason_and_the_flag(in_vllm, qwen3):
    outcomes = in_vllm(start_up.build_layers, qwen3, **FP6)
    assert {outcomes[kind] for kind in SERVED} == {"THRUD"}
    for kind in (*UNSERVED, SQUARE_ROOT, "multi-head latent attention", "sparse"):
        assert f"Thrud cannot serve {kind}" in outcomes[kind]
        assert "--kv-cache-dtype fp8" in outcomes[kind]


def test_a_packed_dtype_on_another_backend_stops(in_vllm, qwen3):
    outcomes = in_vllm(start_up.build_layers, qwen3, **FP6 | {"attention_backend": "TRITON_ATTN"})
    assert "TRITON_ATTN cannot read the cache dtype fp6_e2m3" in outcomes["plain"]


def connector(name, **extra):
    settings = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return {"kv_transfer_config": settings}


def test_configurations_are_completed_or_refused_by_name(in_vllm, qwen3):
    drafter = {"method": "draft_model", "model": qwen3, "num_speculative_tokens": 2}
    six_ranks = {"tensor_parallel_size": 6, "distributed_executor_backend": "external_launcher"}
    nested = {"connectors": [connector("NixlConnector")["kv_transfer_config"]]}
    cases = [
        ({"kv_cache_dtype": "fp6_e2m3"}, ["THRUD", None]),
        (FP6 | {"speculative_config": drafter}, ["THRUD", "THRUD"]),
        (
            FP6 | {"speculative_config": drafter | {"attention_backend": "TRITON_ATTN"}},
            ["THRUD", "TRITON_ATTN"],
        ),
        (FP6 | {"kv_offloading_size": 1}, ["THRUD", None]),
        ({"attention_backend": "THRUD"} | connector("ExampleConnector"), ["THRUD", None]),
        (FP6 | connector("ExampleConnector"), "ExampleConnector needs.*THRUD_CALIBRATION"),
        (FP6 | connector("MultiConnector", **nested), "NixlConnector needs"),
        (FP6 | connector("OffloadingConnector", spec_name="FSOffloadingSpec"), "FSOffloadingSpec"),
        (FP6 | six_ranks | {"decode_context_parallel_size": 3}, "decode context parallelism"),
        (FP6 | {"runner": "pooling"}, "cannot calibrate a pooling model"),
        (FP6 | {"additional_config": {"thrud_fallback": "FAST"}}, "THRUD_FALLBACK is 'FAST'"),
        (FP6 | {"additional_config": {"thrud_calibration": "absent"}}, "absent: there is no such"),
    ]
    outcomes = in_vllm(start_up.configure_each, qwen3, [options for options, _ in cases])
    for outcome, (options, expected) in zip(outcomes, cases, strict=True):
        if isinstance(expected, str):
            assert re.search(expected, str(outcome)), options
        else:
            assert outcome == expected, options


@pytest.mark.parametrize(
    ("model_type", "architecture", "reason"),
    [
        ("deepseek_v3", "DeepseekV3ForCausalLM", "multi-head latent"),
        ("glm_moe_dsa", "GlmMoeDsaForCausalLM", "multi-head latent"),
        ("deepseek_v4", "DeepseekV4ForCausalLM", "sparse or compressed"),
        ("qwen4_exp_text", "Qwen4ExpForCausalLM", "sparse or compressed"),
    ],
)
def test_latent_and_sparse_models_are_refused_before_they_load(
    in_vllm, tmp_path, model_type, architecture, reason
):
    config = transformers.AutoConfig.for_model(model_type, architectures=[architecture])
    if model_type == "qwen4_exp_text":  # Without an indexer, vLLM runs it as a dense model.
        config.update({f"indexer_{name}": size for name, size in QWEN4_INDEXER.items()})
    config.save_pretrained(tmp_path)
    with pytest.raises(Stopped, match=f"Thrud cannot serve {reason}.*--kv-cache-dtype fp8"):
        in_vllm(engines.configure, str(tmp_path), skip_tokenizer_init=True, **FP6)


def test_batch_invariance_with_chunked_prefill_is_refused(in_vllm, qwen3):
    with pytest.raises(Stopped, match=r"VLLM_BATCH_INVARIANT.*--no-enable-chunked-prefill"):
        in_vllm(engines.configure, qwen3, env={"VLLM_BATCH_INVARIANT": "1"}, **FP6)


def test_the_banner_cannot_break_start_up(in_vllm):
    in_vllm(start_up.show_a_broken_banner)
    assert "could not show its banner" in in_vllm.log
