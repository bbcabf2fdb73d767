"""Reads a prompt from an argument, a file or standard input."""

import codecs
import os
import sys
from pathlib import Path

MAX_PROMPT_BYTES = 16 * 2**20

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_prompt(argument: str | None = None, file: Path | None = None) -> str:
    """Returns the prompt with Unix line ends, and without the blank space at its end."""
    if argument is not None and file is not None:
        raise ValueError("give a prompt or --prompt-file, not both")
    if file is not None:
        try:
            with file.open("rb") as stream:
                data = stream.read(MAX_PROMPT_BYTES + 1)
        except OSError as error:
            raise OSError(f"cannot read the prompt file {file}: {error.strerror}") from error
        return decode_text(data, str(file))
    if argument is not None and argument != "-":
        return decode_text(os.fsencode(argument), "the prompt")
    if sys.stdin is None or (argument is None and sys.stdin.isatty()):
        raise ValueError("give a prompt: as an argument, with --prompt-file, or on standard input")
    return decode_text(sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1), "standard input")


def decode_text(data: bytes, source: str) -> str:
    if len(data) > MAX_PROMPT_BYTES:
        raise ValueError(f"{source} is larger than the limit of {MAX_PROMPT_BYTES // 2**20} MiB")
    encoding = next((name for marks, name in _MARKED_ENCODINGS if data.startswith(marks)), "utf-8")
    advice = "save it as UTF-8, or as UTF-16 with a byte order mark"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{source} is not {encoding.upper()} text at byte {error.start}; {advice}"
        ) from error
    if "\0" in text:
        raise ValueError(f"{source} holds zero bytes, so it is not text; {advice}")
    # An editor's last newline is not meant as part of the prompt, and would change a completion.
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip()
    if not text:
        raise ValueError(f"{source} is empty")
    return text
