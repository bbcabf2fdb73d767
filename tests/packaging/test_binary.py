"""What the header and the installed library ask of the programs that use them."""

import re
import shutil

import pytest
from commands import run

from thrud._core.native.library import library


@pytest.fixture
def header(checkout):
    return checkout / "include" / "thrud" / "thrud.h"


def test_exports_are_exactly_the_headers_functions(header):
    declared = re.findall(r"^THRUD_API [^(]*\b(\w+)\(", header.read_text(), re.MULTILINE)
    symbols = run("nm", "--dynamic", "--defined-only", "--format=posix", library()._name)
    assert "thrud_attention" in declared
    assert sorted(line.split()[0] for line in symbols.splitlines()) == sorted(declared)


def test_needs_only_the_cpp_runtime_and_openmp():
    needed = re.findall(r"NEEDED.*\[([^.]+)", run("readelf", "--dynamic", library()._name))
    runtime = {"libstdc++", "libgcc_s", "libc", "libm", "libdl", "libpthread", "librt"}
    others = {name for name in needed if not name.startswith("ld-linux")} - runtime
    assert others in ({"libgomp"}, {"libomp"})


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_header_is_strict_and_has_no_implicit_padding(header, language, standard):
    strict = ["-pedantic", "-Wall", "-Wextra", "-Wpadded", "-Werror", "-fsyntax-only"]
    assert run("cc", "-x", language, f"-std={standard}", *strict, header) == ""


BULK_COPY = """
#include "cuda/ptx/barrier.cuh"
__global__ void copy(const uint8_t* from, uint32_t to, uint64_t policy) {
  __shared__ thrud::cuda::ptx::PhaseBarrier landed;
  landed.copy_bulk<16, 0>(to, 0, from, policy);
}
"""


def test_a_bulk_copy_does_not_call_into_the_driver_on_sm_120(checkout, tmp_path):
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None or "sm_120" not in run(nvcc, "--list-gpu-code"):
        pytest.skip("needs CUDA 12.8 or later")
    (tmp_path / "copy.cu").write_text(BULK_COPY)
    run(nvcc, "-std=c++20", "-arch=sm_120", "-cubin", f"-I{checkout}/src", "copy.cu", cwd=tmp_path)
    assert b"__cuda_syscall" not in (tmp_path / "copy.cubin").read_bytes()
