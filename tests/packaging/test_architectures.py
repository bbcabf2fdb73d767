"""How the build chooses its CUDA architectures, with stand-ins for nvcc and nvidia-smi."""

import shutil

import pytest
from commands import attempt


@pytest.fixture
def choose(checkout, tmp_path):
    def stand_in(name, lines):
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {lines}\n")
        (tmp_path / name).chmod(0o755)

    def choose(*, variable="", option="", gpus=None, nvcc="13.0"):
        if gpus:
            stand_in("nvidia-smi", gpus)
        if nvcc:
            codes = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
            stand_in("nvcc", f'"$([ $1 = --version ] && echo release {nvcc}, || echo {codes})"')
        status, output = attempt(
            shutil.which("cmake"),
            f"-DTHRUD_CUDA_ARCHS={option}",
            "-DCMAKE_IGNORE_PATH=/usr/local/cuda;/usr/local/cuda/bin",
            "-P",
            checkout / "cmake" / "CudaArchitectures.cmake",
            env={"PATH": str(tmp_path), "THRUD_CUDA_ARCHS": variable},
        )
        return status, " ".join(output.split())

    return choose


@pytest.mark.parametrize(
    ("settings", "chosen"),
    [
        ({}, "the CPU alone"),
        ({"nvcc": False}, "the CPU alone"),
        ({"gpus": "9.0 8.6 9.0"}, "architectures 86;90a"),
        ({"gpus": "9.0", "variable": "None"}, "the CPU alone"),
        ({"gpus": "9.0", "variable": "120"}, "architectures 120"),
        ({"variable": "120", "option": "100"}, "architectures 100"),
        ({"variable": '"12.0, SM_80 90a;100f"\r\n'}, "architectures 80;90a;100f;120"),
        ({"variable": "120ptx 120f 80f"}, "architectures 80;120f;120ptx"),
        ({"variable": "86 80", "nvcc": "12.5"}, "architectures 80;86"),
        ({"variable": "none", "nvcc": "11.8"}, "the CPU alone"),
        ({"variable": "80@90"}, "architectures 80@90"),
        ({"variable": "120@90"}, "architectures 120@90"),
    ],
)
def test_choice(choose, settings, chosen):
    status, output = choose(**settings)
    assert status == 0
    assert output.endswith(chosen)
    assert "Warning" not in output


@pytest.mark.parametrize(
    ("settings", "warning"),
    [({"gpus": "7.5"}, "needs sm_80 or later"), ({"gpus": "9.0", "nvcc": False}, "but no nvcc")],
)
def test_gpu_that_cannot_be_served_is_named(choose, settings, warning):
    status, output = choose(**settings)
    assert status == 0
    assert warning in output
    assert output.endswith("the CPU alone")


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"variable": "hopper"}, '"hopper", which is not an architecture'),
        ({"variable": "80;75"}, "has 75, but Thrud needs 80 or later"),
        ({"gpus": "9.0", "nvcc": "12.4"}, "from CUDA 12.4, but Thrud needs 12.5 or later"),
        ({"variable": "80 120@90"}, "120@90, which must be built alone"),
        ({"variable": "121"}, "cannot build for sm_121"),
        ({"variable": "90", "nvcc": False}, "nvcc was not found"),
    ],
)
def test_bad_request_is_refused(choose, settings, error):
    status, output = choose(**settings)
    assert status != 0
    assert error in output
