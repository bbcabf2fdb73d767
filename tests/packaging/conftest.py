"""These tests build Thrud as users do, for the CPU alone, from a copy of the checkout."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def source(checkout, tmp_path_factory):
    copy = tmp_path_factory.mktemp("source") / "thrud source"
    left_out = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    shutil.copytree(checkout, copy, ignore=left_out)
    shutil.copy(checkout / ".gitignore", copy)
    return copy


@pytest.fixture(scope="module", autouse=True)
def cpu_only_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THRUD_CUDA_ARCHS", "none")
        for name in ("CMAKE_ARGS", "PYTHONPATH"):
            patch.delenv(name, raising=False)
        yield
