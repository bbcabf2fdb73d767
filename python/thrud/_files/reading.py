"""What every reader of a user's file shares: a size limit, decoding, and errors of one line."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

Shape = TypeVar("Shape")

_LONGEST_REASON = 400  # A reason may quote the file, which may hold anything.
_DAMAGE = ValueError, TypeError, AttributeError, LookupError, ArithmeticError, RecursionError


class BadFileError(ValueError):
    """A user's file that cannot be used. The message is one line, and begins with the file."""

    @classmethod
    def at(cls, place: object, reason: str, remedy: str = "") -> "BadFileError":
        reason = one_line(reason[:_LONGEST_REASON])
        return cls(f"{place}: {reason}; {remedy}" if remedy else f"{place}: {reason}")


class LineError(ValueError):
    """Raised inside `reading`, which then reports `file:line`."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


@contextlib.contextmanager
def reading(source: object, *, remedy: str = "") -> Iterator[None]:
    """Turns whatever a missing or damaged file can raise into a BadFileError that names it."""
    try:
        yield
    except BadFileError:
        raise
    except (OSError, *_DAMAGE) as error:
        place = f"{source}:{error.line}" if isinstance(error, LineError) else source
        raise BadFileError.at(place, _reason(error), remedy) from error


def _reason(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, KeyError):
        return f"{error} is missing"
    return getattr(error, "strerror", None) or str(error)


def one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.splitlines())))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:_LONGEST_REASON]


def with_type(error: Exception) -> str:
    """For an error that is recorded, so that the work can go on."""
    return f"{type(error).__name__}: {first_line(error)}"


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expands `~`. As in a shell, an unknown user's stays as it is, where `Path` would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_bytes(path: Path, *, limit: int) -> bytes:
    with path.open("rb") as file:
        return within_limit(file.read(limit + 1), limit)


def within_limit(content: bytes, limit: int) -> bytes:
    if len(content) > limit:
        size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
        raise ValueError(f"it is larger than the limit of {size}")
    return content


def read_text(path: Path, *, limit: int) -> str:
    """Call it inside `reading`, like `read_bytes` and `read_json`."""
    return decode(read_bytes(path, limit=limit))


def decode(content: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, without its byte order mark and with Unix line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise LineError(line, "it is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path, *, limit: int) -> Any:
    content = read_bytes(path, limit=limit)
    try:
        return json.loads(content)  # Given bytes, it knows byte order marks and UTF-16.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is cut short, or not JSON ({error})") from None


def checked(shape: type[Shape], document: object) -> Shape:
    """Parsed JSON as a dataclass, a TypedDict or a container of them. Other keys are ignored.

    Raises a ValueError that gives the place of the first value of a wrong type.
    """
    import msgspec  # Only those who read such a file wait for it.

    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
