"""The C++ folders depend on one another only as docs/architecture.md says."""

import re
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"
MAY_INCLUDE = {
    "api": {"thrud", "cuda", "cpu", "reference", "plan", "core"},
    "cuda": {"plan", "core"},
    "cpu": {"core"},
    "reference": {"core"},
    "plan": {"core"},
    "core": set(),
}


def test_includes_point_one_way():
    assert {path.name for path in SOURCES.iterdir() if path.is_dir()} == MAY_INCLUDE.keys()
    for folder, allowed in MAY_INCLUDE.items():
        for path in filter(Path.is_file, (SOURCES / folder).rglob("*")):
            included = set(re.findall(r'#include "(\w+)/', path.read_text()))
            assert included <= {folder, *allowed}, path
