"""Decides whether an output may replace a file, and writes it whole or not at all."""

import json
import os
import stat
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from thrud._files.reading import read_json

_LARGEST_JSON = 64 * 2**20
_LARGEST_HEADER = 16 * 2**20
# What matplotlib puts near the start of an SVG, a PNG and a PDF.
_FIGURE_MARKS = b"<dc:title>Matplotlib v", b"Software\0Matplotlib", b"%PDF-1.4\n%\xac\xdc \xab\xba"


class OutputError(OSError, ValueError):
    """An output that was refused, or failed. The file is as it was."""


class Kind(NamedTuple):
    name: str  # Completes "it is not".
    recognises: Callable[[Path], bool]  # Any version counts. It may raise for another kind.


def json_kind(tag: str) -> Kind:
    """A JSON object whose `kind` or `format` is `tag`."""

    def recognises(path: Path) -> bool:
        document = read_json(path, limit=_LARGEST_JSON)
        return isinstance(document, dict) and tag in (document.get("kind"), document.get("format"))

    return Kind(f"a `{tag}` file", recognises)


def safetensors_kind(tag: str) -> Kind:
    """By the `format` in the header alone, so that a file that was cut short can be made again."""

    def recognises(path: Path) -> bool:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _LARGEST_HEADER)))
        return bool(header["__metadata__"]["format"] == tag)

    return Kind(f"a `{tag}` file", recognises)


def _is_figure(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    return any(mark in start for mark in _FIGURE_MARKS)


FIGURE = Kind("a chart", _is_figure)


def check_output(
    path: Path, kind: Kind, *, inputs: Iterable[str | os.PathLike[str] | None] = ()
) -> None:
    """Call it before long work. An output may replace only an empty file, or one of its kind."""
    try:
        obstacle = _obstacle(path, kind, inputs)
    except OSError as error:
        obstacle = error.strerror
    if obstacle:
        raise OutputError(f"cannot write {path}: {obstacle}")


def write_output(path: Path, content: bytes, kind: Kind) -> None:
    check_output(path, kind)
    replace_file(path, content)


def replace_file(path: Path, content: bytes, *, mode: int = 0o666) -> None:
    """Without the check, for a path that Thrud chose. `mode` is for a file that is new."""
    target = _real(path)  # A link keeps pointing at the file.
    partial = target.with_name(f".thrud-{uuid.uuid4().hex}.partial")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if target.exists():
                partial.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def _obstacle(
    path: Path, kind: Kind, inputs: Iterable[str | os.PathLike[str] | None]
) -> str | None:
    target = _real(path)
    if any(_real(each) == target for each in inputs if each):
        return "that would overwrite another of this command's files"
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        return f"{target.parent} is not a writable folder"
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(found.st_mode):
        return "it is not a regular file"
    if not os.access(path, os.W_OK):
        return "it is read-only"
    if found.st_size and not _is_of_kind(path, kind):
        return f"it exists, and is not {kind.name}; remove it, or choose another path"
    return None


def _is_of_kind(path: Path, kind: Kind) -> bool:
    try:
        return kind.recognises(path)
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _real(path: str | os.PathLike[str]) -> Path:
    """`Path.resolve` would raise a RuntimeError for a loop of links."""
    return Path(os.path.realpath(path))
