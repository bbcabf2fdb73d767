"""No command replaces a file that it did not write, and a failed write is one line."""

import errno
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from thrud._files.outputs import FIGURE, check_output, json_kind, safetensors_kind, write_output
from thrud.cli import main

STORED = Path(__file__).parents[1] / "released" / "stored"
RESULT = json_kind("thrud bench linear")
# Each option that names an output, which is the last word.
WRITERS = [
    "accuracy model --json",
    "accuracy model --plot",
    "calibrate model --out",
    "draft-vocab model --out",
    "tune --shapes 64x64 --device cpu --output",
    "bench attention --json",
    "bench linear --json",
    "bench engine qwen3-8b --json",
    "bench serve model --json",
    "bench boards --json",
    "bench transformers --json",
    "bench report run.json --chart",
    "bench plot run.json --out",
    "bench compare run.json run.json --chart",
]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("line", WRITERS)
def test_a_file_of_another_kind_and_a_loop_of_links_are_refused(line, monkeypatch):
    pytest.importorskip("matplotlib")
    pytest.importorskip("safetensors")
    shutil.copy(STORED / "bench_attention.json", "run.json")
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    Path("mine.svg").write_text("<svg/>")
    Path("loop.svg").symlink_to("loop.svg")
    for name, cause in ("mine.svg", "it exists, and is not"), ("loop.svg", "Too many levels"):
        monkeypatch.setattr(sys, "argv", ["thrud", *line.split(), name])
        with pytest.raises(SystemExit, match=f"^thrud: cannot write {name}: {cause}"):
            main()
    assert Path("mine.svg").read_text() == "<svg/>"


def test_each_stored_file_is_of_its_own_kind_alone():
    kinds = {
        "bench_linear.json": RESULT,
        "bench_attention.json": json_kind("thrud bench attention"),
        "draft_vocab.json": json_kind("thrud.draft_vocab"),
        "calibration.safetensors": safetensors_kind("thrud.calibration"),
        "no file": FIGURE,
    }
    for path in Path(shutil.copytree(STORED, "copy")).iterdir():
        for name, kind in kinds.items():
            if name == path.name:
                check_output(path, kind)
            else:
                with pytest.raises(ValueError, match="it exists, and is not"):
                    check_output(path, kind)


def test_a_collection_of_results_is_not_a_result():
    one = json.loads((STORED / "bench_linear.json").read_text())
    for text in json.dumps([one]), json.dumps({"monday": one}), f"{json.dumps(one)}\n" * 2:
        Path("all.json").write_text(text)
        with pytest.raises(ValueError, match="it exists, and is not"):
            write_output(Path("all.json"), b"", RESULT)


@pytest.mark.parametrize("file_type", ["svg", "png", "pdf"])
def test_a_chart_can_be_drawn_again(file_type):
    image = io.BytesIO()
    pytest.importorskip("matplotlib.figure").Figure((1, 1)).savefig(image, format=file_type)
    Path("chart").write_bytes(image.getvalue())
    write_output(Path("chart"), b"new", FIGURE)
    assert Path("chart").read_bytes() == b"new"


def test_an_input_is_refused_under_any_name():
    shutil.copy(STORED / "bench_linear.json", "run.json")
    Path("link").symlink_to("run.json")
    with pytest.raises(ValueError, match="would overwrite"):
        check_output(Path("link"), RESULT, inputs=[None, "./run.json"])


def test_a_link_and_the_permissions_are_kept():
    (file := Path("x" * 255)).touch(0o640)
    Path("link").symlink_to(file)
    write_output(Path("link"), b"new", RESULT)
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_full_disk_names_the_file_and_leaves_the_old_one(monkeypatch, tmp_path):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    old = Path(shutil.copy(STORED / "bench_linear.json", "run.json")).read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"^cannot write run\.json: No space left"):
        write_output(Path("run.json"), b"new", RESULT)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


def test_a_full_disk_behind_standard_output_is_one_line():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "thrud", "--version"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"thrud: .*No space left on device\n", done.stderr)
