"""Saves a matplotlib figure. matplotlib is optional, and is imported only to draw."""

import contextlib
import importlib.util
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thrud._files.outputs import FIGURE, check_output, write_output

_FILE_TYPES = ".svg", ".png", ".pdf"
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "thrud",  # The same results give the same SVG, which suits version control.
}


def check_drawable(path: Path) -> None:
    """Fails before minutes of measuring, if `drawing` would fail after them."""
    if path.suffix.lower() not in _FILE_TYPES:
        raise ValueError(f"{path} must end in one of {', '.join(_FILE_TYPES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("a chart needs matplotlib: pip install matplotlib")
    check_output(path, FIGURE)


@contextlib.contextmanager
def drawing(path: Path, *, width: float, height: float) -> Iterator[Any]:
    """Yields an empty figure of this many inches, and then saves it."""
    check_drawable(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    file_type, image = path.suffix.lower()[1:], io.BytesIO()
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        metadata = {"Date": None} if file_type == "svg" else None
        figure.savefig(image, format=file_type, dpi=150, metadata=metadata)
    write_output(path, image.getvalue(), FIGURE)


def literal(text: str) -> str:
    """A user's text as a label. matplotlib would read what lies between two $ as mathematics."""
    return text.replace("$", r"\$")
