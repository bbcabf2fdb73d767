"""`thrud bench engine`. Not its times."""

import json
import os
import subprocess
import sys

import pytest
from engines import ON_GPU, SMALL_ENGINE

from thrud.tools.bench import runs
from thrud.tools.bench.engine.plan import Case, Plan
from thrud.tools.bench.engine.results import Results, Timing


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": "qwen9"}, "model 'qwen9' is not one of qwen3-8b"),
        ({"engines": ("fast",)}, "engine 'fast' is not one of stock-bf16"),
        ({"drafts": 3}, "qwen3-8b has no MTP head"),
        ({"cases": (Case.parse("1x40K"),)}, "case 1x40K has over the 39,936 tokens"),
    ],
)
def test_a_plan_that_cannot_run_is_refused_by_name(changes, reason):
    with pytest.raises(ValueError, match=reason):
        Plan(**{"model": "qwen3-8b", "engines": ("thrud",), "cases": (Case(1, 8),)} | changes)


def test_the_speed_up_is_over_the_faster_stock_engine_in_the_same_case():
    steps = {"stock-bf16": 9, "stock-fp8": 6, "thrud": 4}
    timings = [Timing(name, "1x1K", ms, 1) for name, ms in steps.items()]
    results = Results(None, timings=[*timings, Timing("thrud", "8x1K", 1, 1)])
    assert list(map(results.speed_up, results.timings[2:])) == [1.5, None]


def test_a_run_is_printed_and_saved(vllm_environment, tmp_path):
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    options = json.dumps(SMALL_ENGINE | {"hf_overrides": sizes})
    command = [sys.executable, "-m", "thrud", "bench", "engine", "qwen3-8b", "--layers", "1"]
    command += ["--engines", "thrud-swaps", "--cases", "2x16", "--steps", "1", "--options", options]
    command += ["--json", tmp_path / "run.json", *["--profile"] * ON_GPU]
    environment = vllm_environment | {"XDG_CACHE_HOME": os.fspath(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "lm_head: int8" in done.stdout
    assert "linear: " in done.stdout
    assert list(runs.load(tmp_path / "run.json").times) == ["thrud-swaps: 2x16"]
