"""Families with unusual heads or masks, on fp6."""

import engines
import numpy as np
import PIL.Image
import pytest
import tiny_families
import torch
import transformers
from engines import FP6, ON_GPU
from safetensors.torch import load_file
from tiny_models import IMAGE_PAD, WINDOWED, worst_gap

WHOLE_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2, 4, 96, 192]}


def check_gemma_4(in_vllm, folder, **options):
    """Gives the longest query and the window of each call that Python made with spans."""
    model = tiny_families.gemma4(folder)
    bands = np.random.default_rng(0).integers(0, 256, (2, 2, 1, 3), np.uint8)
    first, second = (PIL.Image.fromarray(x).resize((480, 336), 0) for x in bands)
    text = engines.prompt_rounds()[1][0]
    requests = [
        ([20, 21, IMAGE_PAD, 22], [first]),
        # A step would end inside its second image, and later a prefix hit does.
        ([*text[:70], IMAGE_PAD, 23, IMAGE_PAD], [second, first]),
        (text[200:300], []),
    ]
    prompts = [
        {"prompt_token_ids": ids, "multi_modal_data": {"image": images} if images else {}}
        for ids, images in requests
    ]
    options |= {"limit_mm_per_prompt": {"image": 2, "video": 0}, "block_size": 32}
    replies, scored, with_spans, sizes = in_vllm(engines.describe_images, model, prompts, **options)
    assert "fp6 in 4 layers" in in_vllm.log
    assert sizes == {"layers.0": 2 * 388, "layers.1": 772}  # Two heads of 256, and one of 512.
    assert [reply.cached for reply in replies[3:]] == [64, 192, 96]

    def gap(answers, index, *, both_ways=True):
        def inputs(ids):
            images = requests[index][1]
            if not images:
                return {}
            pixels = transformers.AutoImageProcessor.from_pretrained(model)(
                images, return_tensors="pt"
            )
            del pixels["num_soft_tokens_per_image"]
            return {**pixels, "mm_token_type_ids": (ids == IMAGE_PAD).int() * both_ways}

        auto_class = transformers.AutoModelForImageTextToText
        return worst_gap(model, answers[index::3], auto_class=auto_class, inputs=inputs)

    assert max(gap(replies + scored, index) for index in range(3)) < 0.1
    assert gap(scored[:3], 0, both_ways=False) > 0.2, "the scores do not depend on the spans"
    return with_spans


def test_gemma_4_with_images_and_shared_keys_and_values(in_vllm, tmp_path):
    """It names no backend, which vLLM would then choose. A GPU gets vLLM's default graphs."""
    compilation = {"custom_ops": ["none"]}
    with_spans = check_gemma_4(
        in_vllm, tmp_path, kv_cache_dtype="fp6_e2m3", compilation_config=compilation
    )
    assert min(rows for rows, _ in with_spans) > 1
    assert {window for _, window in with_spans} == {WINDOWED["sliding_window"]}


@pytest.mark.cuda
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_gemma_4_with_its_images_in_whole_graphs(in_vllm, tmp_path):
    compilation = WHOLE_GRAPHS | {"custom_ops": ["none"]}
    with_spans = check_gemma_4(in_vllm, tmp_path, compilation_config=compilation, **FP6)
    assert with_spans == [], "an image was not replayed"


def test_phi_3_mini(in_vllm, tmp_path):
    model = tiny_families.phi3_mini(tmp_path)
    run = in_vllm(engines.generate, model, **FP6)
    assert "fp6 d96" in in_vllm.log
    assert worst_gap(model, run.replies) < 0.1


@pytest.fixture(scope="module")
def mimo_run(in_vllm, tmp_path_factory):
    """It starts on weights that need no value gain, and is then sent the model's."""
    folder = tmp_path_factory.mktemp("mimo")
    model, file = tiny_families.mimo(folder / "model"), folder / "mimo.safetensors"
    options = {"hf_overrides": tiny_families.MIMO_IN_VLLM, "save_to": file, "enforce_eager": True}
    run, _, _ = in_vllm(engines.generate_around_new_weights, model, **options)
    return model, run, in_vllm.log, load_file(file)["layers.1.value_gain"]


def test_mimo_with_outliers_in_its_values(mimo_run):
    model, run, log, gain = mimo_run
    assert "fp6 d192/128" in log
    assert worst_gap(model, run.replies) < 0.1
    assert (gain[0, tiny_families.VALUE_OUTLIERS] / gain[0].median() >= 64).all()
    assert (gain[1] == 1).all()


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_rank_of_two_has_a_value_gain(in_vllm, mimo_run, tmp_path):
    model, _, _, gain = mimo_run
    file = tmp_path / "ranks.safetensors"
    options = {"hf_overrides": tiny_families.MIMO_IN_VLLM, "save_to": file}
    run = in_vllm(engines.generate, model, tensor_parallel_size=2, **options, **FP6)
    assert "with a value gain in 1 layer" in in_vllm.log
    assert worst_gap(model, run.replies) < 0.1
    steps = (load_file(file)["layers.1.value_gain"] / gain).log2()
    assert steps.abs().max() <= 1  # Each gain is rounded to a power of two.


def test_alibi_stays_off_the_dense_route(in_vllm, tmp_path):
    model = tiny_families.bloom(tmp_path)
    run = in_vllm(engines.generate, model, env={"THRUD_PREFILL": "dense"}, **FP6)
    assert worst_gap(model, run.replies) < 0.1


def test_llama_4_attends_in_chunks(in_vllm, tmp_path):
    model = tiny_families.llama4(tmp_path)
    options = {"compilation_config": {"custom_ops": ["none"]}, "env": {"THRUD_PREFILL": "dense"}}
    run = in_vllm(engines.generate, model, **options, **FP6)
    assert worst_gap(model, run.replies) < 0.1
    assert worst_gap(model, run.replies, attention_chunk_size=1024) > 0.3
