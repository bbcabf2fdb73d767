"""The manual's examples for transformers."""

import re
import runpy
from pathlib import Path

import sample_models  # noqa: F401 (it skips this file without transformers)

DOCS = Path(__file__).parents[3] / "docs"


def test_the_examples_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (DOCS / "transformers.md").read_text() + (DOCS / "heads.md").read_text()
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)))
    runpy.run_path(str(script))
    printed = capsys.readouterr().out
    print(printed)
    assert re.search("Paris.*four.*Paris.*Seine.*Biscuit.*Pepper", printed, re.DOTALL)
