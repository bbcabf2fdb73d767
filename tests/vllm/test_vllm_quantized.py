"""Quantised checkpoints in engines, with the swaps and without. `pytest -s` prints the gaps."""

import pytest
import quantized_models
import swapped_engines
import torch
from engines import ON_GPU
from quantized_models import CHECKPOINTS
from tiny_models import worst_gap

# On the CPU, vLLM's wheel has no quantised kernel but its emulation of NVFP4.
NAMES = list(CHECKPOINTS) if ON_GPU else ["compressed-tensors NVFP4"]
EMULATED = {"linear_backend": "emulation"}


@pytest.fixture(scope="module")
def runs(in_vllm, tmp_path_factory):
    saved = {x: quantized_models.save(tmp_path_factory.mktemp("quantized"), x) for x in NAMES}
    jobs = {name: (saved[name][0], EMULATED if "NVFP4" in name else {}) for name in NAMES}
    done = in_vllm(swapped_engines.swap_each, jobs)
    return {name: (saved[name][1], done[name]) for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_log_probabilities_are_as_close_to_the_exact_model_as_vllms(runs, name):
    exact, run = runs[name]
    assert not isinstance(run, str), run
    (stock_few, stock_many), (few, many), line = run
    assert line.startswith(f"9 of 9 layers swapped ({CHECKPOINTS[name][2]}, unquantised)")
    print(f"\n{name}, with the swaps and without:")
    assert worst_gap(exact, few) <= worst_gap(exact, stock_few)
    # The first token of a long prompt comes from vLLM's own kernels, but for the head.
    assert many[0].logprobs[0] == pytest.approx(stock_many[0].logprobs[0], abs=0.03)


def test_swapped_layers_follow_reloaded_weights(in_vllm, tmp_path):
    (model, _), (other, exact) = (
        quantized_models.save(tmp_path / name, "ModelOpt NVFP4", num_hidden_layers=1, **changes)
        for name, changes in (("first", {}), ("second", {"initializer_range": 0.05}))
    )
    job = swapped_engines.generate_after_reloading, model, other
    assert worst_gap(exact, in_vllm(*job, env={"THRUD_LINEAR": "always"}, **EMULATED)) < 0.03


@pytest.mark.skipif(not ON_GPU, reason="vLLM compiles range by range on a GPU only")
def test_compiled_steps_of_few_rows_do_not_round_x(in_vllm, tmp_path):
    model, exact = quantized_models.save(tmp_path, "ModelOpt fp8", num_hidden_layers=1)
    job, env = (swapped_engines.generate_quantized, model), {"THRUD_LINEAR": "always"}
    (few, many), (line,) = in_vllm(*job, env=env, compilation_config={"mode": 3})
    assert line.endswith("compiled apart for up to 64 tokens")
    assert worst_gap(exact, few) < 0.025  # As in bf16. Rounding x to fp8 costs more.
    assert worst_gap(exact, many) < 0.3


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_time_their_shards_and_make_one_choice(in_vllm, tmp_path):
    model, exact = quantized_models.save(tmp_path, "ModelOpt NVFP4", num_hidden_layers=1)
    env = {"THRUD_LINEAR": "1", "XDG_CACHE_HOME": str(tmp_path)}
    job = swapped_engines.generate_quantized, model
    (few, _), lines = in_vllm(*job, env=env, tensor_parallel_size=2, **EMULATED)
    first, second = (line.split("; timed in")[0] for line in lines)
    assert first == second
    assert "layers swapped (nvfp4" in first, "the emulation decodes the whole weight in each call"
    assert worst_gap(exact, few) < 0.2
