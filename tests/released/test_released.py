"""Programs and files from Thrud 0.1.0, against today's code."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import typer
import user_program
from typer.testing import CliRunner

import thrud
from thrud._core.linear_table import device_name
from thrud._core.native.library import library
from thrud._files.draft_vocab_file import DraftVocabFile
from thrud.cli import build_app

HERE = Path(__file__).parent
STORED = HERE / "stored"
PAGES = safetensors.torch.load_file(STORED / "pages.safetensors")


def test_the_c_program_calls_every_function():
    declared = re.findall(r"^THRUD_API .*?(\w+\()", (HERE / "thrud.h").read_text(), re.MULTILINE)
    assert len(declared) > 20
    assert not [call for call in declared if call not in (HERE / "engine.c").read_text()]


def test_the_c_program_runs(tmp_path):
    built, program = Path(library()._name), tmp_path / "engine"
    linking = [built, f"-Wl,-rpath,{built.parent}", "-lm"]
    subprocess.run(["cc", "-std=c11", HERE / "engine.c", *linking, "-o", program], check=True)
    subprocess.run([program], check=True)


@pytest.mark.parametrize("part", [name for name in vars(user_program) if name.startswith("use_")])
def test_the_python_program_runs(part):
    getattr(user_program, part)()


def test_every_command_takes_its_flags():
    root = typer.main.get_command(build_app())
    for line in (HERE / "commands.txt").read_text().splitlines():
        command, words = root, line.split()
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        own_flags = {word for word in line.partition(" -- ")[0].split() if word.startswith("-")}
        assert own_flags <= {flag for p in command.params for flag in p.opts + p.secondary_opts}
        command.make_context("thrud", words)


@pytest.mark.parametrize("name", sorted({key.rpartition(".")[0] for key in PAGES}))
def test_pages_mean_what_they_did(name):
    format, head_dim = name.split(".")
    shape = {"page_size": 16, "kv_heads": 1, "head_dim": int(head_dim), "format": format}
    if thrud.is_packed(format):
        shape["calibration"] = thrud.Calibration(PAGES[f"{name}.offset"], PAGES[f"{name}.gain"])
    cache = thrud.PagedCache.from_buffer(PAGES[f"{name}.data"].clone(), **shape)
    projection = torch.stack(cache.read(torch.arange(16))) @ user_program.numbers(int(head_dim), 2)
    for side, expected in zip(projection, PAGES[f"{name}.projection"], strict=True):
        user_program.assert_near(side, expected, 1e-5)


def test_the_calibration_loads():
    path = STORED / "calibration.safetensors"
    stored = safetensors.torch.load_file(path)
    model = thrud.enable(user_program.small_model(), calibration=path)
    layers = model(torch.tensor([[3]])).past_key_values.layers
    assert len(layers) == 2
    for index, layer in enumerate(layers):
        assert torch.equal(layer.pages.calibration.offset, stored[f"layers.{index}.offset"])
        assert torch.equal(layer.pages.calibration.gain, stored[f"layers.{index}.gain"])


def test_the_draft_vocabulary_loads():
    kept = DraftVocabFile(STORED / "draft_vocab.json").keep(0, vocab_size=256)
    assert kept == [7 * place % 256 for place in range(256)]


def test_the_tuning_table_decides(tmp_path):
    """A table names the processor that it was measured on, so that alone is replaced."""
    table = json.loads((STORED / "tuning_table.json").read_text())
    table["device"] = device_name(torch.device("cpu"))
    (path := tmp_path / "table.json").write_text(json.dumps(table))
    plans = "[thrud.linear_plan(64, 64, rows=rows, device='cpu') for rows in (1, 16)]"
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import thrud; print([(p.measured, p.wins) for p in {plans}])"],
        env=os.environ | {"THRUD_LINEAR_TABLE": str(path), "CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert printed == f"{[(True, entry['kernel'] != 'torch') for entry in table['entries']]}\n"


@pytest.mark.parametrize("name", ["attention", "linear", "serve"])
def test_results_can_be_compared(name):
    path = STORED / f"bench_{name}.json"
    saved = json.loads(path.read_text())
    first = saved.get("measurements", saved.get("results"))[0]
    time = first.get("us") or first.get("thrud_us") or 1000 / first["tokens_per_second"]
    words = ["bench", "compare", str(path), str(path)]
    assert f"{time:,.2f}" in CliRunner().invoke(build_app(), words, catch_exceptions=False).stdout
