"""The manual's examples for transformers."""

import re
import runpy
from pathlib import Path

import pytest
from sample_models import passing

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.filterwarnings("error:.*past_key_values")
def test_the_examples_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (DOCS / "transformers.md").read_text() + (DOCS / "heads.md").read_text()
    (keyword,) = passing(None)
    text = re.sub(r"\bcache=", f"{keyword}=", text)  # Older releases have another name for it.
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)))
    runpy.run_path(str(script))
    printed = capsys.readouterr().out
    print(printed)
    assert re.search("Paris.*four.*Paris.*Seine.*Biscuit.*Pepper", printed, re.DOTALL)
