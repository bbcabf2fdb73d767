"""`thrud calibrate --config`, `thrud accuracy --engine vllm`, and one file in both engines."""

import json
import random

import engines
import pytest
import swapped_engines
import tiny_models
import tool_runs
import torch
import transformers
import yaml
from child import Stopped
from safetensors.torch import load_file

import thrud
from thrud.tools import calibrate
from thrud.tools.accuracy import with_transformers
from thrud.tools.accuracy.report import Request

TEXT = " ".join(f"t{i}" for i in random.Random(0).choices(range(3, 300), k=400))
AS_A_USER = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


def write_config(folder, model, **options):
    options = {"model": model, "port": 8123} | engines.SMALL_ENGINE | options
    (folder / "text.txt").write_text(TEXT)
    (folder / "serve.yaml").write_text(yaml.safe_dump(options))
    return folder / "serve.yaml", "--text", folder / "text.txt"


@pytest.fixture(scope="module")
def from_transformers(qwen3, tmp_path_factory):
    file = tmp_path_factory.mktemp("calibration") / "transformers.safetensors"
    calibrate.with_transformers(qwen3, file, documents=[TEXT], device="cpu")
    return file


@pytest.fixture(scope="module")
def from_vllm(in_vllm, qwen3, tmp_path_factory):
    """The file, and the drafter that it covers."""
    folder = tmp_path_factory.mktemp("config")
    drafter = tiny_models.dspark_drafter(folder / "drafter", layers=2)
    speculation = {"method": "dspark", "model": drafter, "num_speculative_tokens": 7}
    options = write_config(folder, qwen3, speculative_config=speculation, kv_cache_dtype="fp8")
    file = folder / "vllm.safetensors"
    env = AS_A_USER | {"THRUD_CALIBRATION": str(file)}
    assert not in_vllm(tool_runs.command, "calibrate", "--out", file, "--config", *options, env=env)
    return file, speculation


@pytest.mark.filterwarnings("error:.*(made for|could not be checked)")
def test_a_file_from_vllm_covers_the_drafter_and_serves_transformers(
    qwen3, from_vllm, from_transformers
):
    ours, theirs = load_file(from_vllm[0]), load_file(from_transformers)
    gains = sorted(name.removesuffix(".gain") for name in ours if name.endswith("gain"))
    assert gains == ["draft.layers.0", "draft.layers.1", "layers.0", "layers.1"]
    assert "draft.weights.layers.1.self_attn.k_proj.weight" in ours
    for name in ("layers.0.gain", "layers.1.gain"):  # The positions differ, and the text does not.
        assert (ours[name] / theirs[name]).log().abs().mean() < 0.05
    model = transformers.AutoModelForCausalLM.from_pretrained(qwen3)
    thrud.enable(model, calibration=from_vllm[0])


@pytest.mark.skipif(engines.ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_load_what_one_saved_and_swap_their_shards(in_vllm, qwen3, from_vllm, tmp_path):
    file, speculation = from_vllm
    kept = list(range(5, 150, 2))  # None of them is the second rank's.
    (tmp_path / "vocab.json").write_text(json.dumps(kept))
    env = {"THRUD_CALIBRATION": str(file), "THRUD_LINEAR": "1", "THRUD_LM_HEAD": "fp8"}
    env |= {"THRUD_DRAFT_VOCAB": str(tmp_path / "vocab.json"), "THRUD_DRAFT_VOCAB_SIZE": "0"}
    run, ranks, _ = in_vllm(
        swapped_engines.generate,
        qwen3,
        save_to=tmp_path / "in_use",
        speculative_config=speculation,
        tensor_parallel_size=2,
        env=env,
        **engines.FP6,
    )
    assert "could not be checked" not in in_vllm.log
    assert run.drafted
    assert tiny_models.worst_gap(qwen3, run.replies) < 0.15
    torch.testing.assert_close(load_file(tmp_path / "in_use"), load_file(file), rtol=0, atol=0)
    (target, draft), (_, second_draft) = ranks
    assert target[:3] == ("Fp8Weight", tiny_models.VOCABULARY // 2, 0)
    assert (draft[:2], second_draft[1]) == (("Fp8Weight", len(kept)), 0)
    swapped_engines.assert_trimmed_copy(target[3], draft[3], kept)


def test_other_weights_are_refused(in_vllm, from_transformers, tmp_path):
    other = tiny_models.qwen3(tmp_path, initializer_range=0.07)
    with pytest.raises(Stopped, match=r"transformers\.safetensors: .*other weights.*layer 0"):
        in_vllm(tool_runs.load_on_rank, other, from_transformers, rank=0, ranks=2)


def test_a_rank_takes_its_head_of_mjolnirs_scales(in_vllm, qwen3, tmp_path):
    amax = {"model.layers.1.self_attn.attn": {"k": [[1.0] * 128, [2.0] * 127 + [80.0]]}}
    file = tmp_path / "e2m3.json"
    file.write_text(json.dumps({"format": "mjolnir.kv_scales/2", "model": qwen3, "amax": amax}))
    assert in_vllm(tool_runs.load_on_rank, qwen3, file, rank=1, ranks=2) == [[1] * 127 + [40]]
    assert "Calibrating afresh is more accurate" in in_vllm.log


def test_accuracy_agrees_with_transformers(in_vllm, qwen3, from_transformers, tmp_path):
    options = "--engine", "vllm", "--kv", "fp6", "--tokens", 64, "--context", 256
    files = "--calibration", from_transformers, "--json", tmp_path / "out.json"
    setup = write_config(tmp_path, qwen3)
    env = AS_A_USER | {"VLLM_LOGGING_LEVEL": "INFO"}
    assert not in_vllm(tool_runs.command, "accuracy", *setup, *options, *files, env=env)
    assert f"calibration {from_transformers}" in in_vllm.log
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    sizes = [(row["name"], row["bytes_per_token"]) for row in rows]
    assert sizes == [("unquantised", 2048), ("fp8", 1024), ("fp6", 784)]

    request = Request(["fp6"], [TEXT], tokens=64, context=256, calibration=from_transformers)
    expected = {r.name: r.scores for r in with_transformers.measure(qwen3, request).rows}
    for row in rows:
        assert list(row["scores"]) == ["early", "long"]
        for passage, score in row["scores"].items():
            other = expected[row["name"]][passage]
            print(row["name"], passage, score, other)
            assert score["perplexity"] == pytest.approx(other.perplexity, rel=0.03)
            # vLLM's KL is a lower bound, and also holds the rounding of bf16 activations.
            assert 0.5 * other.mean_kl <= score["mean_kl"] <= 2 * other.mean_kl
