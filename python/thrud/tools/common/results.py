"""The JSON that commands print and save: an object that begins with its `kind` and `version`.

A benchmark's also has the `machine` that it ran on, and a list of measurements.
"""

import dataclasses
import json
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from thrud._files.outputs import check_output, json_kind, write_output
from thrud._files.reading import checked, read_json

VERSION = 1

_LARGEST_FILE = 64 << 20
# Users' scripts know these benchmarks' measurements by another name.
_OTHER_NAMES = {"thrud bench serve": "results", "thrud bench boards": "estimates"}


@dataclasses.dataclass(frozen=True)
class Speed:
    """One of the timings that `thrud verify` shows."""

    case: str
    bytes: int = 0
    us: float | None = None
    read_us: float | None = None
    failure: str = ""


class Run(NamedTuple):
    """What one benchmark saves."""

    kind: str
    machine: dict[str, Any]  # From `describe_machine`. Empty for a server that was already running.
    measurements: list[Any]  # Dataclasses when saved, and dicts when loaded.
    facts: Mapping[str, Any] = {}  # What else holds for the whole run.

    def save(self, path: Path) -> None:
        machine = {"machine": self.machine} if self.machine else {}
        measurements = {_OTHER_NAMES.get(self.kind, "measurements"): self.measurements}
        save(path, self.kind, {**machine, **self.facts, **measurements})

    @classmethod
    def load(cls, path: Path, kinds: Collection[str]) -> "Run":
        """Call it inside `reading`, with your checks of the measurements."""
        document = read_json(path, limit=_LARGEST_FILE)
        if not isinstance(document, dict) or (kind := str(document.pop("kind", ""))) not in kinds:
            raise ValueError(f"it was not saved by the --json of {' or '.join(kinds)}")
        if (version := document.pop("version")) != VERSION:
            raise ValueError(f"it has version {version}, and this release reads {VERSION}")
        json.dumps(document, ensure_ascii=False).encode()  # Half a surrogate pair cannot be shown.
        machine = document.pop("machine", {})
        checked(_Machine, machine)
        rows = document.pop(_OTHER_NAMES.get(kind, "measurements"))
        return cls(kind, machine, checked(list[dict[str, Any]], rows), document)


class _Machine(TypedDict, total=False):
    device: str
    hardware: str
    versions: dict[str, str | None]  # None if a package's was not recorded.
    peers: list[str]


def to_json(kind: str, content: Mapping[str, Any]) -> str:
    """Dataclasses become objects. NaN and infinity, which JSON lacks, become null."""
    text = json.dumps({"kind": kind, "version": VERSION, **content}, default=dataclasses.asdict)
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=1)


def check_destination(
    path: Path | None, kind: str, *, inputs: Iterable[str | os.PathLike[str] | None] = ()
) -> None:
    """Fails before minutes of measuring, if `save` would fail after them."""
    if path is not None:
        check_output(path, json_kind(kind), inputs=inputs)


def save(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    write_output(path, f"{to_json(kind, content)}\n".encode(), json_kind(kind))
