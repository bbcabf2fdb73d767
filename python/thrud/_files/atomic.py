"""Writes files so that an interrupted run leaves the old one whole."""

import os
from pathlib import Path


def check_writable(path: Path) -> None:
    """Fails now, rather than after minutes of measuring."""
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: {path.parent} is not a writable folder")


def write_atomically(path: Path, content: bytes) -> None:
    check_writable(path)
    replace_file(path, content)


def replace_file(path: Path, content: bytes) -> None:
    """The same without the check, so that a failure is an OSError."""
    path = path.resolve()  # A link keeps pointing at the file.
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
