"""Makes the mistakes of docs/troubleshooting.md that need neither a build nor a vLLM engine."""

import re
import sys
from pathlib import Path

import pytest
import torch
from sample_models import cache_of, passing, transformers

import thrud
from thrud import cli
from thrud.integrations.transformers import load_cache, save_cache

PAGE = (Path(__file__).parents[3] / "docs/troubleshooting.md").read_text()
MESSAGES = re.findall(r"^\| `(.*?)` \|", PAGE, re.MULTILINE)


def assert_listed(error, expected):
    patterns = {message: ".*".join(map(re.escape, message.split("…"))) for message in MESSAGES}
    assert [x for x, pattern in patterns.items() if expected in x and re.search(pattern, error)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("generate . Hello", "no config.json"),
        ("plan novel", "no model type"),
        ("bench attention --json novel/config.json", "it exists"),
        ("serve ./deepseek_v3 --dry-run", "cannot serve"),
        ("serve ./llama --kv-cache-dtype fp6 --dry-run", "vLLM's name"),
        ("serve ./llama --kv fp6 --attention-backend FLASH_ATTN --dry-run", "only Thrud reads"),
        ("THRUD_DISABLE=1 serve ./llama --dry-run", "switches Thrud off"),
        ("serve qwen3.8-27b-mtp3-vocab32k --dry-run", "the preset needs"),
    ],
)
def test_a_commands_message_is_listed(line, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "novel", "deepseek_v3", "llama":
        Path(name).mkdir()
        Path(name, "config.json").write_text(f'{{"model_type": "{name}"}}')
    words = line.split()
    if "=" in words[0]:
        monkeypatch.setenv(*words.pop(0).split("="))
    monkeypatch.setattr(sys, "argv", ["thrud", *words])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert_listed(stop.value.code or capsys.readouterr().out, expected)


@torch.no_grad()
def test_a_caches_messages_are_listed(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model, other = (transformers.LlamaForCausalLM(config).eval() for _ in range(2))
    tokens = torch.arange(4)[None]
    stock = cache_of(model(tokens))
    packed = cache_of(thrud.enable(model)(tokens))
    save_cache(model, packed, tmp_path / "cache")
    mistakes = {
        "without Thrud": lambda: model(tokens, **passing(stock)),
        "now uses": lambda: thrud.enable(model, "fp8")(tokens, **passing(packed)),
        "another model": lambda: load_cache(thrud.enable(other), tmp_path / "cache"),
    }
    for expected, mistake in mistakes.items():
        with pytest.raises(ValueError, match=expected) as caught:
            mistake()
        assert_listed(str(caught.value), expected)
