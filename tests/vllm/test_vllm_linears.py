"""The swap of vLLM's linear layers: what Thrud reads, and which calls it takes."""

import re

import pytest
import swapped_linears
from quantized_models import CHECKPOINTS

BF16_ROUNDING = 0.005


@pytest.fixture(scope="module")
def outcomes(in_vllm, qwen3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("linears")
    return in_vllm(
        swapped_linears.check_linears, qwen3, folder, env={"XDG_CACHE_HOME": str(folder)}
    )


@pytest.mark.parametrize(("checkpoint", "kernel"), swapped_linears.LAYOUTS)
def test_weights_are_read_in_place_as_each_kernel_lays_them_out(outcomes, checkpoint, kernel):
    format, error = outcomes[checkpoint, kernel]
    for_blackwell = "CutlassNvFp4" in kernel
    assert format == ("nvfp4_swizzled" if for_blackwell else CHECKPOINTS[checkpoint][2])
    assert error < BF16_ROUNDING


def test_each_row_count_goes_to_its_winner_and_the_banner_explains_the_rest(outcomes):
    line, served, error = outcomes["routes"]
    assert served == {"few": [1, 2, 3], "some": [2, 9, 60]}
    assert error < BF16_ROUNDING
    assert line.startswith(
        "2 of 7 layers swapped (unquantised), for up to 4 to 64 rows; vLLM keeps"
    )
    reasons = (
        "in a layout of OwnMethod",
        "repacked by Marlin",
        "whose result",
        "of a shape",
        "where",
    )
    assert all(f" 1 {reason}" in line for reason in reasons)


def test_only_an_exact_silu_gate_is_fused(outcomes):
    assert outcomes["gates"] == ["silu"]
    (few, few_error), (many, many_error) = outcomes["gated_calls"]
    assert (few, many) == (["silu_gate", None], [])
    assert max(few_error, many_error) < 2 * BF16_ROUNDING


def test_times_are_remembered_and_have_a_deadline(outcomes):
    first, second, damaged, hurried = outcomes["remembering"]
    assert re.sub(r"timed in \d\.\d s", "times remembered", first) == second != first
    assert "timed in" in damaged
    assert hurried.startswith("nothing was swapped; vLLM keeps 2 that could not be timed")


def test_x_is_quantised_only_for_many_rows(outcomes):
    assert outcomes["marks"] == [None, "fp8", None]


def test_each_compiled_range_holds_only_its_winners(outcomes):
    products, has_own_cache_key = outcomes["compiled_ranges"]
    assert products == {(1, 16): (2, 0), (17, 48): (1, 1), (49, 192): (0, 2)}
    assert has_own_cache_key
