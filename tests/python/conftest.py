"""Fixtures for all Python tests. Those marked `cuda` are skipped where there is no GPU."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import thrud
from thrud._core import linear_table

settings.register_profile(
    "thrud",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("thrud")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(2)  # Otherwise every worker takes every core.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if not thrud.cuda_architectures():
            pytest.skip("needs a CUDA build of Thrud")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=["bf16", "fp16", "fp8", "fp6", "k6v4", "int4"])
def format(request):
    return request.param


@pytest.fixture(params=["fp6", "k6v4", "int4"])
def packed_format(request):
    return request.param


@pytest.fixture
def many_rows_in_torch(monkeypatch):
    """The linear heuristic chooses as it does with AVX-512, whatever this processor has."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    linear_table.forget()
    yield
    linear_table.forget()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
