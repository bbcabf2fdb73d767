"""`thrud platform`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from thrud._core import support
from thrud.cli import build_app
from thrud.tools.common import platforms

RELEASE = "80", "87", "89", "90a", "100f", "110f", "120f", "120ptx"

DRIVER = """
#include <string.h>
int cuInit(int flags) { return flags; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strncpy(name, "A Thor", size); return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75 ? 11 : 0;
  return which != 75 && which != 76;
}
"""


def test_a_release_serves_every_known_gpu(monkeypatch):
    monkeypatch.setattr(support, "cuda_architectures", lambda: RELEASE)
    assert {row.name: row.code for row in platforms.known()} == {
        "a100": "sm_80",
        "rtx30": "sm_80",
        "orin": "sm_87",
        "ada": "sm_89",
        "hopper": "sm_90a",
        "b200": "sm_100f",
        "b300": "sm_100f",
        "thor": "sm_110f",
        "rtx50": "sm_120f",
        "spark": "sm_120f",
    }
    assert all(row.products for row in platforms.known())
    later = platforms.detect("sm_130").platform
    assert (later.name, later.code) == ("unlisted", "PTX 120")


@pytest.mark.parametrize(
    ("capability", "built", "code"),
    [
        (90, ["80"], None),
        (80, ["86"], None),
        (103, ["100a"], None),
        (101, ["100f"], None),
        (101, ["101"], "sm_101"),
        (90, ["80@90"], "sm_80@90"),
    ],
)
def test_which_code_a_gpu_loads(capability, built, code):
    assert platforms.loaded_code(capability, built) == code


@pytest.mark.parametrize("text", ["thor", " Thor ", "sm_110", "SM110", "11.0", "110", '"110f"'])
def test_spellings(text):
    found = platforms.detect(None, {"THRUD_ARCH": text})
    assert (found.platform.name, found.source) == ("thor", "THRUD_ARCH")


@pytest.mark.parametrize("text", ["thunder", "7.5", "11", "1100"])
def test_a_bad_name_is_refused_with_its_source(text):
    with pytest.raises(ValueError, match=r"MJOLNIR_ARCH is .* must be one of a100, "):
        platforms.detect(None, {"MJOLNIR_ARCH": text})


def test_thor_is_listed_under_both_of_its_numbers():
    rows = {row.capability: (row.name, row.backend) for row in platforms.known()}
    assert rows[101] == rows[110] == ("thor", "mma.sync")
    assert rows[90] == ("hopper", "wgmma, mma.sync")
    assert platforms.detect("sm_101").platform.name == "thor"
    assert platforms.detect("thor").platform.capability == 110


def test_the_flag_wins():
    result = CliRunner().invoke(
        build_app(), ["platform", "--arch", "8.7"], env={"THRUD_ARCH": "thor"}
    )
    assert "Detected: orin (sm_87), from --platform." in result.stdout


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_driver_is_asked_without_torch(tmp_path):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    command = [sys.executable, "-X", "importtime", "-m", "thrud", "platform", "--json"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)["detected"]
    assert (found["platform"]["name"], found["source"]) == ("thor", "device")
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "transformers", "huggingface_hub", "matplotlib"}


@pytest.mark.cuda
def test_the_real_driver_agrees_with_torch():
    found = platforms.first_gpu()
    assert divmod(found.platform.capability, 10) == torch.cuda.get_device_capability(0)
    assert found.device_name == torch.cuda.get_device_name(0)
    assert found.platform.code
