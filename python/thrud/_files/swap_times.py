"""The times that vLLM's start-up measured for linear layers, kept for the next start."""

import json
from dataclasses import dataclass
from pathlib import Path

from thrud._files.outputs import replace_file
from thrud._files.reading import checked, read_json, reading

KIND = "thrud swap times"
VERSION = 1

_MOST_BYTES = 16 * 2**20

Times = dict[str, list[tuple[float, float]]]


@dataclass
class _Document:
    kind: str
    version: int
    microseconds: Times


def read(path: Path, row_counts: int) -> Times:
    with reading(path):
        document = checked(_Document, read_json(path, limit=_MOST_BYTES))
        if (document.kind, document.version) != (KIND, VERSION):
            raise ValueError(f"it is not version {VERSION} of a `{KIND}` file")
        if any(len(times) != row_counts for times in document.microseconds.values()):
            raise ValueError(f"a layer does not have {row_counts} pairs of times")
        return document.microseconds


def write(path: Path, times: Times) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, json.dumps(vars(_Document(KIND, VERSION, times))).encode())
