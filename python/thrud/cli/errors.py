"""The one place that turns what a user can put right into a line. A bug keeps its traceback."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator

from thrud._files.reading import one_line

# PyTorch raises these as RuntimeErrors, on a GPU and on the CPU.
_OUT_OF_MEMORY = "out of memory", "can't allocate memory"


@contextlib.contextmanager
def in_one_line() -> Iterator[None]:
    """Exits with status 1 after a mistake. Warnings lose their line of source code."""
    usual_format, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        try:
            yield
        finally:
            warnings.formatwarning = usual_format
            _flush_output()
    except Exception as error:
        if (cause := _cause(error)) is None:
            raise
        sys.exit(f"thrud: {one_line(cause)}")


def _cause(error: Exception) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"this command needs {error.name}, which is not installed"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return str(error) or "out of memory"
    if isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY):
        return f"out of memory: {error}"
    return str(error) if isinstance(error, ValueError | OSError | ImportError) else None


def _flush_output() -> None:
    """Left to Python's exit, a full disk behind `> file` would be reported as an internal error."""
    try:
        print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again.
        raise OSError(error.errno, error.strerror, "standard output") from None


def _format_warning(message: Warning | str, *source: object, **more: object) -> str:
    return f"thrud: warning: {one_line(str(message))}\n"
