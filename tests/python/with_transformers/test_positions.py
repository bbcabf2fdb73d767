"""A model's length counts RoPE's scaling, wherever it is used."""

import json

import pytest
from mutations import assert_survives_damage
from sample_models import random_model, transformers
from saved_models import command, save

from thrud.integrations.common.positions import model_positions
from thrud.integrations.transformers.calibration import sample
from thrud.tools.common.checkpoint import load_config

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "stated", "rope", "expected"),
    [
        ("llama", 8192, None, 8192),
        ("llama", 8192, YARN, 32768),
        ("qwen3", 40960, YARN | {ORIGINAL: 32768}, 131072),
        ("qwen3", 131072, YARN | {ORIGINAL: 32768}, 131072),
        ("llama", 4096, {"type": "linear", "factor": 4.0}, 16384),
        ("llama", 4096, {"type": "dynamic", "factor": 2.0}, 8192),
        ("llama", 131072, LLAMA3 | {ORIGINAL: 8192}, 131072),
        ("gemma3_text", 131072, {"rope_type": "linear", "factor": 8.0}, 131072),
    ],
)
def test_a_config_and_its_json_agree(family, stated, rope, expected):
    settings = {"max_position_embeddings": stated, "rope_scaling": rope and dict(rope)}
    assert model_positions({"text_config": {"model_type": family, **settings}}) == expected
    assert model_positions(transformers.AutoConfig.for_model(family, **settings)) == expected


def test_other_names_for_the_length():
    assert model_positions(transformers.GPT2Config()) == 1024
    assert model_positions(transformers.BloomConfig()) is None


def test_the_calibration_sample_reaches_the_scaled_positions():
    model = random_model("llama", rope_scaling=dict(YARN))
    assert 3 * 1024 < max(snippet.start for snippet in sample(model.model, None)) < 4 * 1024


def test_the_commands_reach_them(tmp_path):
    folder = save(tmp_path, max_position_embeddings=32, rope_scaling=dict(YARN))
    assert command("generate", folder, "x" * 100, "--max-new-tokens", 1)[0] == 0
    _, table = command("accuracy", folder, "--kv", "fp6", "--tokens", 16, "--context", 0)
    assert "late: positions 112 to 127" in table


def test_a_damaged_config_is_one_line(tmp_path):
    config = {"model_type": "llama", "max_position_embeddings": 64, "rope_scaling": YARN}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    read = lambda _: model_positions(load_config(str(tmp_path)))  # noqa: E731
    assert_survives_damage(read, path, count=40, named=tmp_path)
