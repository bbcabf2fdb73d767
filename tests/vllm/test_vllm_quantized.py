"""Quantised checkpoints in engines, with the swaps and without. `pytest -s` prints the gaps."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import quantized_models
import swapped_engines
import torch
from engines import ON_GPU
from quantized_models import CHECKPOINTS
from tiny_models import worst_gap

# On the CPU, vLLM's wheel has no quantised kernel but its emulation of NVFP4.
CASES = [(name, "eager") for name in (CHECKPOINTS if ON_GPU else ["ModelOpt NVFP4"])]
CASES += [("ModelOpt fp8", "compiled"), ("own fp8 blocks", "compiled")] * ON_GPU
EMULATED = {"linear_backend": "emulation"}
OPTIONS = {"eager": {}, "compiled": {"compilation_config": {"mode": 3}}}


@pytest.fixture(scope="module")
def runs(in_vllm, tmp_path_factory):
    """On a GPU the engines start side by side."""
    found = {}
    with ThreadPoolExecutor(2 * len(CASES) if ON_GPU else 1) as pool:
        for name, mode in CASES:
            model, exact = quantized_models.save(tmp_path_factory.mktemp("quantized"), name)
            cache = {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
            job = swapped_engines.generate_quantized, model
            options = OPTIONS[mode] | (EMULATED if "NVFP4" in name else {})
            switches = {"THRUD_LINEAR": "0"}, {"THRUD_LINEAR": "always"}
            engines = (pool.submit(in_vllm, *job, env=x | cache, **options) for x in switches)
            found[name, mode] = exact, *engines
    return found


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_log_probabilities_are_as_close_to_the_exact_model_as_vllms(runs, name, mode):
    exact, stock, swapped = runs[name, mode]
    (stock_few, stock_many, _), (few, many, (line,)) = stock.result(), swapped.result()
    assert line.startswith(f"9 of 9 layers swapped ({CHECKPOINTS[name][2]}, unquantised)")
    print(f"\n{name}, {mode}, with the swaps and without:")
    assert worst_gap(exact, few) <= worst_gap(exact, stock_few)
    # The first token of a long prompt comes from vLLM's own kernels, but for the head.
    assert many[0].logprobs[0] == pytest.approx(stock_many[0].logprobs[0], abs=0.03)


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_time_their_shards_and_make_one_choice(in_vllm, tmp_path):
    model, exact = quantized_models.save(tmp_path, "ModelOpt NVFP4", num_hidden_layers=1)
    env = {"THRUD_LINEAR": "1", "XDG_CACHE_HOME": str(tmp_path)}
    job = swapped_engines.generate_quantized, model
    few, _, lines = in_vllm(*job, env=env, tensor_parallel_size=2, **EMULATED)
    first, second = (line.split("; timed in")[0] for line in lines)
    assert first == second
    assert "layers swapped (nvfp4" in first, "the emulation decodes the whole weight in each call"
    assert worst_gap(exact, few) < 0.2
