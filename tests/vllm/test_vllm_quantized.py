"""Quantised checkpoints in engines, with the swaps and without. `pytest -s` prints the gaps."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import quantized_models
import swapped_engines
from engines import ON_GPU
from quantized_models import CHECKPOINTS
from tiny_models import worst_gap

# On the CPU, vLLM's wheel has no quantised kernel but its emulation of NVFP4.
NAMES = list(CHECKPOINTS) if ON_GPU else ["ModelOpt NVFP4"]


@pytest.fixture(scope="module")
def runs(in_vllm, tmp_path_factory):
    """On a GPU the engines start side by side."""
    found = {}
    with ThreadPoolExecutor(2 * len(NAMES) if ON_GPU else 1) as pool:
        for name in NAMES:
            model, exact = quantized_models.save(tmp_path_factory.mktemp("quantized"), name)
            job = swapped_engines.generate_quantized, model, CHECKPOINTS[name][2]
            switches = {"THRUD_LINEAR": "0"}, {"THRUD_LINEAR": "always"}
            found[name] = exact, *(pool.submit(in_vllm, *job, env=env) for env in switches)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_log_probabilities_are_as_close_to_the_exact_model_as_vllms(runs, name):
    exact, stock, swapped = runs[name]
    (stock_few, stock_many, _), (few, many, line) = stock.result(), swapped.result()
    assert line.startswith(f"9 of 9 layers swapped ({CHECKPOINTS[name][2]}, unquantised)")
    print(f"\n{name}, with the swaps and without:")
    assert worst_gap(exact, few) <= worst_gap(exact, stock_few)
    # The first token of a long prompt comes from vLLM's own kernels, but for the head.
    assert many[0].logprobs[0] == pytest.approx(stock_many[0].logprobs[0], abs=0.03)
