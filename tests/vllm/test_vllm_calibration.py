"""Where a calibration comes from, and what keeps it."""

import engines
import pytest
import start_up
import tiny_models
import torch
from engines import FP6, ON_GPU
from safetensors.torch import load_file
from tiny_models import worst_gap


def test_every_start_fits_the_same_whatever_is_asked(in_vllm, qwen3, fp6_run, tmp_path):
    file = tmp_path / "again.safetensors"
    in_vllm(engines.generate, qwen3, rounds=[[[9] * 20]], save_to=file, **FP6)
    torch.testing.assert_close(load_file(file), load_file(fp6_run[2]), rtol=0, atol=0)


def test_the_gains_find_the_outlier_channels(fp6_run):
    gain = load_file(fp6_run[2])["layers.0.gain"]
    assert gain.shape == (2, 128)
    outliers = gain[:, [3, 67]] / gain.median()
    assert ((outliers > 40) & (outliers < 100)).all()


def test_new_weights_are_fitted_in_place_and_old_pages_are_dropped(in_vllm, qwen3):
    run, repeated, in_place = in_vllm(engines.generate_around_new_weights, qwen3)
    assert worst_gap(qwen3, [*run.replies, repeated]) < 0.1
    assert in_place
    assert run.replies[0].cached == 0 < repeated.cached
    assert in_vllm.log.count("fitted its calibration to the new weights") == 1


def test_new_weights_get_the_calibration_of_a_fresh_start(in_vllm, qwen3, fp6_run, tmp_path):
    file = tmp_path / "refitted.safetensors"
    in_vllm(engines.generate_around_new_weights, qwen3, save_to=file)
    torch.testing.assert_close(load_file(file), load_file(fp6_run[2]), rtol=0, atol=0)


def test_a_value_gain_that_the_graphs_would_not_read_is_dropped_aloud(in_vllm):
    assert in_vllm(start_up.refit_under_graphs) == (False, False)
    assert "captured without a value gain" in in_vllm.log


def test_it_is_fitted_where_another_backend_cuts_the_pages_up(in_vllm, qwen3, tmp_path):
    drafter = tiny_models.eagle_drafter(tmp_path)
    run, page_sizes = in_vllm(engines.generate_with_cut_pages, qwen3, drafter)
    assert page_sizes == {64}
    assert worst_gap(qwen3, run.replies) < 0.1


def test_two_instances_exchange_pages_under_one_file(in_vllm, qwen3, fp6_run, tmp_path):
    options = FP6 | {
        "kv_transfer_config": {
            "kv_connector": "ExampleConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
        },
        "enforce_eager": True,
        "max_num_batched_tokens": 512,
        "rounds": [engines.prompt_rounds()[0][:1]],
        "env": {"THRUD_CALIBRATION": str(fp6_run[2])},
    }
    sender, receiver = (in_vllm(engines.generate, qwen3, **options) for _ in range(2))
    assert f"calibration {fp6_run[2]}" in in_vllm.log
    assert (sender.replies[0].cached, receiver.replies[0].cached) == (0, 384)
    assert worst_gap(qwen3, receiver.replies) < 0.1


@pytest.mark.skipif(not ON_GPU, reason="vLLM offloads from a GPU only")
def test_pages_come_back_from_offloading(in_vllm, qwen3):
    env = {"VLLM_USE_SIMPLE_KV_OFFLOAD": "1"}
    run = in_vllm(engines.generate_from_offloaded_pages, qwen3, env=env)
    assert run.replies[0].cached
    assert worst_gap(qwen3, run.replies) < 0.1


def test_nixl_peers_agree_only_under_one_calibration(in_vllm, qwen3):
    first, other, same = in_vllm(start_up.nixl_handshakes, qwen3, ["a1", "b2", "a1"])
    assert first == same != other


@pytest.mark.skipif(not ON_GPU, reason="vLLM cannot sleep on the CPU")
def test_sleep_and_wake_keep_it(in_vllm, qwen3):
    for run in in_vllm(engines.generate_around_sleep, qwen3):
        assert worst_gap(qwen3, run.replies) < 0.1
    assert in_vllm.log.count("fitted at start-up") == 1
