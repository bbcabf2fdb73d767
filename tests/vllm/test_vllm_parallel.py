"""Several ranks, LoRA and batch invariance, on fp6."""

import engines
import planner
import pytest
import start_up
import tiny_models
import torch
from engines import FP6, ON_GPU
from safetensors.torch import load_file
from tiny_models import worst_gap

two_devices = pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")


def assert_same_calibration(file, single_rank_file):
    """Apart from rounding, which differs with how a product is split."""
    whole = load_file(single_rank_file)
    for name, part in load_file(file).items():
        assert (part - whole.pop(name)).norm() < 0.03 * part.norm(), name
    assert not whole


@two_devices
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_calibrates_its_share(in_vllm, qwen3, fp6_run, tmp_path, split):
    file = tmp_path / "ranks.safetensors"
    run = in_vllm(engines.generate, qwen3, save_to=file, **{split: 2}, **FP6)
    assert worst_gap(qwen3, run.replies) < 0.1
    assert in_vllm.log.count("fitted at start-up") == 1
    assert_same_calibration(file, fp6_run[2])


def test_each_rank_takes_its_own_layer_s_heads_from_a_file(in_vllm, qwen3, tmp_path):
    gemma, mimo = (planner.save(tmp_path / x, planner.MODELS[x]) for x in ("Gemma 4", "MiMo"))
    cases = {  # The model, the layer, its window, a rank's KV heads and the ranks.
        (qwen3, 1, None, 1, 4): (2, [0, 0, 1, 1]),
        (gemma, 0, 1024, 4, 4): (16, [0, 4, 8, 12]),
        (gemma, 5, None, 1, 8): (4, [0, 0, 1, 1, 2, 2, 3, 3]),
        (mimo, 0, 128, 4, 2): (8, [0, 4]),
        (mimo, 5, None, 2, 2): (4, [0, 2]),
    }
    assert in_vllm(start_up.heads_by_rank, list(cases)) == list(cases.values())


@two_devices
def test_data_parallel_engines(in_vllm, qwen3):
    env = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}  # Set at all, it lets replicas share a NUMA node.
    first, second = in_vllm(engines.generate_on_each_replica, qwen3, replicas=2, env=env)
    assert in_vllm.log.count("fitted at start-up") == 1
    assert first == second
    assert worst_gap(qwen3, [first]) < 0.1


def test_lora(in_vllm, qwen3, tmp_path):
    adapter, merged = tiny_models.lora(tmp_path, qwen3)
    run = in_vllm(engines.generate, qwen3, adapter=adapter, enable_lora=True, **FP6)
    assert worst_gap(merged, run.replies) < 0.1
    assert worst_gap(qwen3, run.replies) > 0.5, "the adapter changes nothing"


@pytest.mark.skipif(not ON_GPU, reason="vLLM's other layers are batch-invariant on a GPU only")
def test_batch_invariance(in_vllm, qwen3):
    env = {"VLLM_BATCH_INVARIANT": "1"}
    alone, in_company = in_vllm(engines.generate_alone_and_in_company, qwen3, env=env)
    assert alone == in_company
    assert worst_gap(qwen3, [alone]) < 0.1
