"""Options that take a list. One may be repeated, or hold several values joined by commas."""

import re
from typing import Any

import typer


def list_option(flag: str, example: str, help: str) -> Any:
    return typer.Option(flag, metavar=example, help=help, show_default=False)


def items(values: list[str] | None) -> list[str]:
    return [item.strip().lower() for value in values or () for item in value.split(",")]


def numbers(flag: str, values: list[str] | None, *, least: int | None = None) -> list[int]:
    """Whole numbers, each once. K after one means 1,024."""
    matches = [re.fullmatch(r"(-?\d{1,10})(k?)", item) for item in items(values)]
    found = [int(match[1]) * (1024 if match[2] else 1) for match in matches if match]
    if len(found) < len(matches) or (least is not None and any(n < least for n in found)):
        wanted = "whole numbers" if least is None else f"whole numbers from {least}"
        raise ValueError(f"{flag} takes {wanted}, not {','.join(values or ())!r}")
    return list(dict.fromkeys(found))
