"""Drafters and verification on fp6: under full graphs on a GPU, and eagerly on the CPU."""

import drafter_audit
import engines
import pytest
import tiny_models
import torch
from engines import FP6, ON_GPU
from tiny_models import worst_gap

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="adaptive verification times CUDA graphs")


def test_a_model_drafting_for_itself_is_mostly_accepted(in_vllm, qwen3):
    speculation = {"method": "draft_model", "model": qwen3, "num_speculative_tokens": 3}
    run = in_vllm(engines.generate, qwen3, speculative_config=speculation, **FP6)
    assert "fp6 in 4 layers" in in_vllm.log
    assert worst_gap(qwen3, run.replies) < 0.1
    assert "cannot update draft decode metadata" not in in_vllm.log, "no fused draft loop"
    print("accepted", run.accepted, "of", run.drafted)
    assert run.accepted > 0.7 * run.drafted > 0


def test_eagle(in_vllm, qwen3, tmp_path):
    drafter = tiny_models.eagle_drafter(tmp_path)
    speculation = {"method": "eagle", "model": drafter, "num_speculative_tokens": 3}
    rounds = engines.prompt_rounds()[1:]
    run = in_vllm(engines.generate, qwen3, rounds=rounds, speculative_config=speculation, **FP6)
    assert "fp6 in 3 layers" in in_vllm.log
    assert run.drafted
    assert worst_gap(qwen3, run.replies) < 0.1


@pytest.mark.parametrize("ragged", [False, pytest.param(True, marks=needs_gpu)])
def test_every_layer_of_a_dspark_drafter_matches_the_reference(in_vllm, qwen3, tmp_path, ragged):
    speculation = {
        "method": "dspark",
        "model": tiny_models.dspark_drafter(tmp_path, layers=5),
        "num_speculative_tokens": 7,
        "draft_sample_method": "probabilistic",
        "enable_adaptive_verification": ragged,
    }
    assert_audit_passes(in_vllm, qwen3, speculation, layers=5)


def test_every_layer_of_a_dflash_drafter_matches_the_reference(in_vllm, qwen3, tmp_path):
    drafter = tiny_models.dflash_drafter(tmp_path, layers=2)
    speculation = {"method": "dflash", "model": drafter, "num_speculative_tokens": 3}
    assert_audit_passes(in_vllm, qwen3, speculation, layers=2)


def assert_audit_passes(in_vllm, model, speculation, *, layers):
    run, errors, eager_calls = in_vllm(
        drafter_audit.generate, model, speculative_config=speculation, **FP6
    )
    assert run.drafted
    assert worst_gap(model, run.replies) < 0.15
    assert [format for _, format in errors] == ["fp6"] * layers
    for layer, pairs in errors.items():
        to_cache, to_unrounded = torch.tensor(pairs).amax(dim=0).tolist()
        print(layer, len(pairs), "requests:", to_cache, to_unrounded)
        assert len(pairs) >= 10
        assert to_cache < 0.01
        assert to_unrounded < 0.1
    assert (eager_calls == 0) == ON_GPU
