"""CMake alone builds the library, and other projects use it."""

import os
import shutil

import pytest
from commands import attempt, run

import thrud

PARENT_PROJECT = """
cmake_minimum_required(VERSION 3.24)
project(parent LANGUAGES C CXX)
add_subdirectory("${THRUD}" thrud)
add_executable(decode "${THRUD}/examples/c/decode.c")
target_link_libraries(decode PRIVATE thrud::thrud m)
"""


def build(source, folder, *options):
    # "None" does not optimise, which halves the time.
    run("cmake", "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=None", *options)
    run("cmake", "--build", folder, "--parallel", os.cpu_count())


def test_add_subdirectory(source, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PARENT_PROJECT)
    build(tmp_path, tmp_path / "build", f"-DTHRUD={source}")
    assert "decoded 40 tokens" in run(tmp_path / "build" / "decode")


def test_find_package_shared_and_static(source, tmp_path):
    for shared, library in (("ON", "libthrud.so"), ("OFF", "libthrud.a")):
        build(source, tmp_path / "library", f"-DBUILD_SHARED_LIBS={shared}")
        run("cmake", "--install", tmp_path / "library", "--prefix", tmp_path / "installed")
        prefix = (tmp_path / "installed").rename(tmp_path / f"moved-{shared}")
        assert [path.name for path in prefix.glob("lib*/libthrud*")] == [library]

        example = tmp_path / f"example-{shared}"
        build(source / "examples" / "c", example, f"-DCMAKE_PREFIX_PATH={prefix}")
        assert "decoded 40 tokens" in run(example / "decode")


def test_gpu_that_the_build_lacks_is_refused(source, tmp_path):
    import torch

    if not (torch.cuda.is_available() and thrud.cuda_architectures() and shutil.which("nvcc")):
        pytest.skip("needs a GPU and nvcc")
    major, minor = torch.cuda.get_device_capability()
    other = 90 if major == 8 else 80
    build(
        source,
        tmp_path / "library",
        f"-DTHRUD_CUDA_ARCHS={other}",
        "-DTHRUD_CUDA_KERNELS=bf16_64",
        "-DBUILD_SHARED_LIBS=OFF",
    )
    run("cmake", "--install", tmp_path / "library", "--prefix", tmp_path)
    build(source / "examples" / "c", tmp_path / "example", f"-DCMAKE_PREFIX_PATH={tmp_path}")
    status, output = attempt(tmp_path / "example" / "decode", "cuda")
    assert status == 1
    assert f"THRUD_CUDA_ARCHS={major}{minor}" in output
