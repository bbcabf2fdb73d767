"""Every reader of a user's file gives a result or one line, at a cost linear in the file's size."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mutations import assert_survives_damage
from test_serve import CONFIG, ENV, OVERLAY
from test_texts import LINES

from thrud import serve
from thrud._files.draft_vocab_file import DraftVocabFile
from thrud.tools.common.prompt import read_prompt
from thrud.tools.common.texts import read_documents
from thrud.tools.common.vllm.masking import masked
from thrud.tools.draft_vocab.prompts import read_prompts
from thrud.tools.serve.planning import to_yaml

pytestmark = pytest.mark.filterwarnings("ignore")

STORED = Path(__file__).parents[1] / "released" / "stored"
OPTIONS = {
    "model": "a/b",
    "attention-config": {"backend": "THRUD"},
    "kv-cache-dtype": "fp6_e2m3",
    "chat-template": "{{ x }}",
    "additional-config": {"thrud_lm_head": "fp8"},
    "speculative-config": {"kv_cache_dtype": "fp8"},
}


def dry_run(folder):
    plan = serve.plan(str(folder), platform="thor", environment={}, dry_run=True)
    json.dumps(masked(plan.environment))
    to_yaml(masked(plan.options))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", CONFIG.replace("/configs/Vendor/chat.jinja", "chatml")),
        ("config.yaml", json.dumps(OPTIONS)),
        (".env", ENV),
        ("platforms/thor.yaml", OVERLAY),
    ],
    ids=["yaml", "values", "env", "overlay"],
)
def test_a_config_folder(tmp_path, name, text):
    (tmp_path / "platforms").mkdir()
    (tmp_path / "config.yaml").write_text("model: a/b")
    (tmp_path / name).write_text(text)
    assert_survives_damage(lambda _: dry_run(tmp_path), tmp_path / name, count=60, named=tmp_path)


@pytest.mark.parametrize(
    "text", [LINES, json.dumps([{"messages": [{"role": "user", "parts": [{"text": "a"}]}]}, "b"])]
)
@pytest.mark.parametrize("read", [read_documents, read_prompts, lambda p: read_prompt(file=p)])
def test_a_text(tmp_path, read, text):
    (tmp_path / "t.jsonl").write_text(text)
    assert_survives_damage(read, tmp_path / "t.jsonl")


def test_a_draft_vocabulary(tmp_path):
    path = Path(shutil.copy(STORED / "draft_vocab.json", tmp_path))
    assert_survives_damage(lambda _: DraftVocabFile(path).keep(8, vocab_size=256), path)


@pytest.mark.parametrize("mjolnirs", [False, True])
def test_a_calibration(tmp_path, mjolnirs):
    pytest.importorskip("safetensors")
    from thrud._files.calibration_file import open_file
    from thrud._files.identity import Identity

    def read(path):
        file = open_file(path)
        file.expect_model(Identity("a/b", 2, sketches))
        return file.fingerprint, file.layer("layers.1", kv_heads=1, head_dim=64)

    path = Path(shutil.copy(STORED / "calibration.safetensors", tmp_path))
    sketches = {k: v.clone() for k, v in open_file(path)._tensors.items() if "weights" in k}
    if mjolnirs:
        amax = {"model.layers.1.attn": {"k": [[2.0] * 64]}}
        path.write_text(json.dumps({"format": "mjolnir.kv_scales/2", "model": "a/b", "amax": amax}))
    assert_survives_damage(read, path)


# ---- Cost ----------------------------------------------------------------------------------------


def read_the_worst_files(folder):
    """Each is near its size limit, where a reader that is quadratic in any part takes minutes."""
    replies = [{"role": "assistant", "content": "a"}] * 200_000
    for name, text in [
        ("t.txt", " " * 4_000_000 + "a"),
        ("t.txt", "{" + '"text" ' * 500_000),
        ("t.jsonl", json.dumps(replies)),
        ("t.jsonl", '"a"\n' * 100_000),
    ]:
        (folder / name).write_text(text)
        with contextlib.suppress(ValueError):
            read_prompts(folder / name)
    (folder / "v.json").write_text(json.dumps([n * sys.hash_info.modulus for n in range(200_000)]))
    with contextlib.suppress(ValueError):
        DraftVocabFile(folder / "v.json")
    for unit in "a", "://", "a://b", "a=", "a ", "\n", "A=1\n":
        (folder / "config.yaml").write_text("model: a/b")
        (folder / ".env").write_text("A=" + unit * (120_000 // len(unit)))
        dry_run(folder)


def test_no_file_makes_a_reader_run_away(tmp_path):
    """These take a few seconds together. The limit is on processor time, so load does not count."""
    code = f"""
import pathlib, resource, test_damaged_files
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
test_damaged_files.read_the_worst_files(pathlib.Path({str(tmp_path)!r}))
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)
