"""`thrud generate`, on a small saved model."""

import io
import json
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from sample_models import VOCAB, random_model, transformers
from saved_models import save
from tokenizers import Tokenizer, models, pre_tokenizers

import thrud
from thrud.cli import main

PROMPT = "w5 w17 w200"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose token n is the word "wn"."""
    path = tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "w2 {{ messages[0].content }}{% if add_generation_prompt %} w3{% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(path)
    random_model("llama", max_position_embeddings=4096).save_pretrained(path)
    return path


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command in this process, and returns its error or status, output and report."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["thrud", "generate", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_json_has_the_reply_and_its_figures(run, folder):
    arguments = folder, PROMPT, "--max-new-tokens", 4
    report = json.loads(run(*arguments, "--json")[1])
    assert report["reply"] + "\n" == run(*arguments)[1]
    assert (report["kind"], report["new_tokens"], report["format"]) == ("thrud generate", 4, "fp6")


def test_streams_the_reply_then_reports(run, folder, device):
    status, reply, report = run(folder, PROMPT, "--max-new-tokens", 12, "--device", device)
    assert status == 0
    model = thrud.enable(transformers.AutoModelForCausalLM.from_pretrained(folder).to(device))
    expected = model.generate(torch.tensor([[2, 5, 17, 200, 3]], device=device), max_new_tokens=12)
    assert reply.split() == [f"w{token}" for token in expected[0, 5:].tolist()]
    assert re.search(r"5 in, 12 out.* [\d.]+ tokens/s", report)
    shape = {"q_heads": 4, "kv_heads": 2, "head_dim": 64}
    assert thrud.kernel_name(format="fp6", device=device, **shape) in report
    # 16 tokens x 2 layers x 2 heads, at 100 bytes and at 256.
    assert "6.2 KiB in fp6, 39% of bf16's 16.0 KiB" in report


@pytest.mark.parametrize(
    ("family", "heads", "channels"),
    [
        ("mimo_v2_flash", ["d192/128"], (1 + 2) * (192 + 128)),
        ("gemma4_text", ["d64", "d512"], 2 * 2 * (64 + 512)),
    ],
)
def test_the_report_counts_each_layers_own_heads(run, tmp_path, family, heads, channels):
    printed = run(save(tmp_path, family), "Hi", "--max-new-tokens", 2, "--no-chat", "--json")[1]
    report = json.loads(printed)
    assert re.findall(r"fp6 (d[\d/]+)", report["kernel"]) == heads
    assert report["bf16_bytes"] == 16 * 2 * channels


@pytest.mark.cuda
def test_uses_the_gpu_unasked(run, folder):
    name = thrud.kernel_name(format="fp6", device="cuda", q_heads=4, kv_heads=2, head_dim=64)
    assert name in run(folder, PROMPT, "--max-new-tokens", 2)[2]


def test_a_file_and_standard_input_give_the_same_reply(run, folder, tmp_path):
    options = "--max-new-tokens", 4, "--no-chat", "--kv", "fp8"
    _, reply, report = run(folder, PROMPT, *options)
    assert "3 in, 4 out" in report
    assert "in fp8, 50%" in report
    (tmp_path / "prompt.txt").write_text(PROMPT + "\r\n", encoding="utf-16")
    assert run(folder, "--prompt-file", tmp_path / "prompt.txt", *options)[1] == reply
    assert run(folder, *options, stdin=PROMPT.encode())[1] == reply


def test_sampling_follows_the_seed(run, folder):
    options = "--max-new-tokens", 8, "--temperature", 1
    first, again, other = (run(folder, PROMPT, *options, "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == again != other


def test_a_reply_stops_at_the_last_position(run, folder):
    assert "4093 in, 3 out" in run(folder, "w9 " * 4093, "--no-chat")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([PROMPT, "--kv", "fp5"], "'fp5' is not one of"),
        ([PROMPT, "--device", "gpu"], "'gpu' is not cpu, cuda"),
        ([PROMPT, "--device", "cuda:99"], "(?i:cuda)"),
        ([PROMPT, "--temperature", "1e-40"], "temperature"),
        (["w9 " * 5000], "too long.* only 4,096 positions"),
        ([], "standard input: it is empty"),
    ],
)
def test_a_mistake_is_one_line(run, folder, arguments, message):
    assert re.match(f"thrud: .*{message}", run(folder, *arguments)[0])


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("config.json", "no config.json"),
        ("tokenizer*", "tokenizer"),
        ("*.safetensors", "cannot load the weights"),
    ],
)
def test_an_incomplete_folder_is_named(run, folder, tmp_path, missing, message):
    for file in folder.iterdir():
        if not file.match(missing):
            (tmp_path / file.name).symlink_to(file)
    error = run(tmp_path, PROMPT)[0]
    assert message in error
    assert str(tmp_path) in error


NAN_GAIN = safetensors.torch.save(
    {"layers.0.offset": torch.zeros(2, 64), "layers.0.gain": torch.full((2, 64), torch.nan)},
    {"format": "thrud.calibration", "version": "2"},
)


@pytest.mark.parametrize("content", [NAN_GAIN[:-9], NAN_GAIN], ids=["cut short", "NaN"])
def test_a_damaged_calibration_is_named_before_the_weights_load(
    run, folder, tmp_path, monkeypatch, content
):
    (damaged := tmp_path / "calibration.safetensors").write_bytes(content)
    monkeypatch.setenv("THRUD_CALIBRATION", str(damaged))
    monkeypatch.delattr("thrud.tools.generate.reply.load_model")
    assert run(folder, PROMPT)[0].startswith(f"thrud: {damaged}")


def test_an_unknown_model_is_named_before_torch_is_imported(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-X", "importtime", "-m", "thrud"]
    command += ["generate", "nobody/no-such-model", "hello"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "thrud: unknown model 'nobody/no-such-model'" in result.stderr
    assert "Traceback" not in result.stderr
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
