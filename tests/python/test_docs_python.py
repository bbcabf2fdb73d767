"""docs/python.md and docs/linear.md against the package."""

import re
import runpy
from pathlib import Path

import pytest

import thrud

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "python.md").read_text()


@pytest.mark.parametrize(
    ("page", "name", "shape"), [("python.md", "out", (1, 8, 128)), ("linear.md", "z", (4, 256))]
)
def test_the_examples_run(tmp_path, page, name, shape):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), flags=re.DOTALL)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples))
    names = runpy.run_path(str(script))
    assert names[name].shape == shape


def test_every_public_name_is_described():
    assert not [name for name in dir(thrud) if not re.search(rf"[`.]{name}\b", PAGE)]
