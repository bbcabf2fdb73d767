"""docs/python.md against the package."""

import re
import runpy
from pathlib import Path

import thrud

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text()


def test_the_examples_run(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", PAGE, flags=re.DOTALL)
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples))
    names = runpy.run_path(str(script))
    assert names["out"].shape == (1, 8, 128)


def test_every_public_name_is_described():
    assert not [name for name in dir(thrud) if not re.search(rf"[`.]{name}\b", PAGE)]
