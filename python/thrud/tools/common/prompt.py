"""Reads a prompt from an argument, a file or standard input."""

import os
import sys
from pathlib import Path

from thrud._files.reading import decode, read_bytes, reading, within_limit

MAX_PROMPT_BYTES = 16 * 2**20


def read_prompt(argument: str | None = None, file: Path | None = None) -> str:
    """Returns the prompt with Unix line ends, and without the blank space at its end."""
    if argument is not None and file is not None:
        raise ValueError("give a prompt or --prompt-file, not both")
    if file is not None:
        with reading(file):
            return _as_prompt(read_bytes(file, limit=MAX_PROMPT_BYTES))
    if argument is not None and argument != "-":
        with reading("the prompt"):
            return _as_prompt(os.fsencode(argument))
    if sys.stdin is None or (argument is None and sys.stdin.isatty()):
        raise ValueError("give a prompt: as an argument, with --prompt-file, or on standard input")
    with reading("standard input"):
        content = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
        return _as_prompt(within_limit(content, MAX_PROMPT_BYTES))


def _as_prompt(content: bytes) -> str:
    # An editor's last newline is not meant as part of the prompt, and would change a completion.
    text = decode(content).rstrip()
    if "\0" in text:
        raise ValueError("it holds zero bytes, so it is not text")
    if not text:
        raise ValueError("it is empty")
    return text
