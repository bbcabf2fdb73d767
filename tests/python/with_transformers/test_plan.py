"""`thrud plan`, and the same check in `thrud serve`. tests/vllm compares its counts with vLLM's."""

import json
import shlex
import sys

import pytest
import torch
from mutations import assert_survives_damage
from sample_models import transformers

from thrud import cli, serve
from thrud.tools.plan import plan

QWEN3_8B = {
    "model_type": "qwen3",
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "quantization_config": {"quant_method": "fp8"},
}
SMALL = QWEN3_8B | {"num_hidden_layers": 2}
GIB = 2**30


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return save


@pytest.fixture
def run(monkeypatch, capsys):
    """The command's output, or its line of error."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["thrud", "plan", *words])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or capsys.readouterr().out

    return call


def test_the_json_has_the_bytes_and_tokens_of_each_format(run, saved):
    report = json.loads(run(saved(QWEN3_8B), "--cache-memory", "9G", "--context", "32k", "--json"))
    assert (report["kind"], report["version"], report["served"]) == ("thrud plan", 1, True)
    rows = {"bf16": 512, "fp16": 512, "fp8": 256, "fp6": 196, "k6v4": 164, "int4": 132}
    assert report["bytes_per_token"] == {format: 36 * 8 * size for format, size in rows.items()}
    assert (report["tokens"]["bf16"], report["tokens"]["fp8"]) == (65536, 131072)
    assert report["weight_bytes"] == 2 * 8_190_735_360


@pytest.mark.parametrize(("config", "counted"), [(QWEN3_8B, 136_896), (QWEN3_5_27B, 394_642)])
def test_it_gives_the_tokens_that_engines_counted_on_an_h100(saved, config, counted):
    folder = saved(config | {"num_hidden_layers": 5})
    assert plan(folder, gpu="H100", cache_memory=GIB, context=33 * 1024).tokens["fp6"] == counted


# Milliseconds a step of whole vLLM engines on an H100: stock on bf16, and Thrud on fp6.
# They are in docs/results, but for the 27B's last two, which are from another run. The estimate's
# rate for weights was fitted to such figures, so this guards the fit and does not validate it.
@pytest.mark.parametrize(
    ("config", "measured"),
    [
        (QWEN3_8B, [(6.83, 6.67), (8.45, 7.24), (19.46, 11.53), (13.64, 9.40)]),
        (QWEN3_5_27B, [(13.08, 13.01), (13.82, 13.27), (19.90, 16.41), (23.88, 22.06)]),
    ],
)
def test_the_estimate_is_near_what_engines_showed(saved, config, measured):
    steps = plan(saved(config), gpu="H100", context=32768).decode_estimate
    assert [(x.requests, x.context) for x in steps] == [
        (1, 1024),
        (1, 32768),
        (8, 32768),
        (64, 2048),
    ]
    expected = [stock / ours for stock, ours in measured]
    assert [step.speedup["fp6"] for step in steps] == pytest.approx(expected, rel=0.05)


def test_a_step_reads_only_the_experts_that_its_tokens_choose(saved):
    experts = {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 768}
    few, every = (
        plan(saved(SMALL | experts | {"num_experts_per_tok": n}), gpu="H100") for n in (8, 128)
    )
    assert few.weight_bytes == every.weight_bytes
    assert few.decode_estimate[1].speedup["fp6"] > every.decode_estimate[1].speedup["fp6"] + 0.01


def test_the_report_ends_with_a_command_that_serve_takes(run, saved):
    folder = saved({"model_type": "gemma3", "text_config": {"num_hidden_layers": 6}})
    text = run(f"{folder}/config.json", "--gpu", "NVIDIA A100-SXM4-40GB", "--tp", "2")
    assert "Thrud serves 6 of its 6 attention layers" in text
    assert "Each A100 (40.0 GiB)" in text
    assert "An estimate" in text
    flags = ["--tensor-parallel-size", "2"]
    assert shlex.split(text.splitlines()[-1]) == ["thrud", "serve", folder, "--", *flags]
    assert serve.plan(folder, flags).uses_thrud


def test_gpus_share_kv_heads_until_each_has_one(saved):
    sizes = [plan(saved(SMALL), tensor_parallel=n).bytes_per_token["fp6"] for n in (1, 2, 8, 16)]
    assert sizes == [2 * heads * 196 for heads in (8, 4, 1, 1)]


def test_narrower_values_and_mimos_doubled_kv_heads_are_counted(run, saved):
    folder = saved({"model_type": "mimo_v2_flash", "num_hidden_layers": 2})
    report = plan(folder, gpu="H100")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder))
    widths = [layer.self_attn.v_proj.out_features for layer in model.layers]
    assert [row.kv_heads * row.v_head_dim for row in report.layers] == widths == [512, 1024]
    assert (report.bytes_per_token["fp8"], report.bytes_per_token["fp6"]) == (4 * 320, 4 * 244)
    assert "64/8 of 192 (V 128)" in run(folder)


@pytest.mark.parametrize(("dim", "size"), [(32, 100), (80, 148), (96, 148), (144, 292), (512, 772)])
def test_padding_is_counted_and_named_where_fp8_is_smaller(saved, dim, size):
    report = plan(saved(SMALL | {"head_dim": dim}), gpu="H100")
    assert report.bytes_per_token["fp6"] == 2 * 8 * size
    assert any("fp8 is smaller" in note for note in report.notes) == (size > 2 * dim)


def test_the_context_counts_rope_scaling_and_stops_at_the_models_length(saved):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert plan(saved(SMALL), context=131072).context == 40960
    assert plan(saved(SMALL | {"rope_scaling": yarn})).context == 131072


def test_it_says_what_does_not_fit(run, saved):
    assert "no room for a cache" in run(saved(QWEN3_8B), "--memory", "16G")
    assert run(saved(QWEN3_8B), "--memory", "21GiB").endswith("--max-model-len auto\n")


def test_a_config_of_serve_gives_the_model_and_its_options(saved, tmp_path):
    options = {"model": saved(QWEN3_5_27B), "max-model-len": "8K", "tensor-parallel-size": 2}
    (tmp_path / "a.yaml").write_text(json.dumps(options))
    (tmp_path / "b.yaml").write_text(json.dumps(options | {"mamba-ssm-cache-dtype": "bfloat16"}))
    wide, narrow = (plan(str(tmp_path / name), gpu="thor") for name in ("a.yaml", "b.yaml"))
    assert (wide.context, wide.tensor_parallel) == (8192, 2)
    assert wide.command == ["thrud", "serve", str(tmp_path / "a.yaml")]
    assert narrow.tokens["fp6"] > 1.3 * wide.tokens["fp6"]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (SMALL | {"head_dim": 72}, "head size 72"),
        ({"model_type": "deepseek_v3"}, "multi-head latent attention"),
        ({"model_type": "bert"}, "encoder attention"),
        ({"model_type": "mllama"}, "cross-attention"),
    ],
)
def test_plan_and_serve_give_one_reason_for_a_layer(run, saved, config, reason):
    folder = saved(config)
    assert f"no: {reason}" in run(folder)
    assert json.loads(run(folder, "--json"))["served"] is False
    with pytest.raises(ValueError, match=f"Thrud cannot serve {reason}.*--kv fp8"):
        serve.plan(folder)
    assert serve.plan(folder, kv="fp8").uses_thrud
    assert serve.plan(folder, ["--hf-overrides", '{"head_dim": 128}']).uses_thrud


def test_serve_leaves_a_config_that_it_cannot_read_to_vllm(saved):
    assert serve.plan(saved({"model_type": "known_to_vllm_alone"})).uses_thrud


@pytest.mark.parametrize(
    ("content", "words", "cause"),
    [
        (None, "", "there is no such file"),
        ('{"model_type": "qw', "", "not JSON"),
        ("[]", "", "no model_type"),
        ('{"model_type": "novel"}', "", f"{transformers.__version__} knows no model type 'novel'"),
        ('{"model_type": "vit"}', "", "not a decoder-only language model"),
        ('{"model_type": "qwen3", "num_hidden_layers": 1000000000}', "", "the limit is 4096"),
        ('{"model_type": "qwen3"}', "--tp 3", "cannot be shared among 3 GPUs"),
        ('{"model_type": "qwen3"}', "--tp 0", "--tp is 0"),
        ('{"model_type": "qwen3"}', "--gpu V100", "must be one of A10,"),
        ('{"model_type": "qwen3"}', "--memory 80", "such as 80G"),
        ('{"model_type": "qwen3"}', "--context 0", "such as 8192 or 128K"),
    ],
)
def test_a_mistake_is_one_line(run, tmp_path, content, words, cause):
    file = tmp_path / "config.json"
    if content is not None:
        file.write_text(content)
    (line,) = run(str(file), *words.split()).splitlines()
    assert line.startswith("thrud: ")
    assert cause in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_from_any_editor(saved, tmp_path, encoding):
    clean = plan(saved(SMALL))
    (tmp_path / "config.json").write_text(json.dumps(SMALL, indent=1), encoding, newline="\r\n")
    assert plan(str(tmp_path)) == clean


def test_any_damage_gives_a_report_or_one_line(saved, tmp_path):
    saved(QWEN3_5_27B | {"num_hidden_layers": 4})
    assert_survives_damage(
        lambda file: plan(str(file), gpu="H100"), tmp_path / "config.json", count=30
    )
