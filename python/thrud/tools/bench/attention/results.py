"""A run's measurements, and the JSON file that keeps them."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from thrud._files.outputs import json_kind, write_output
from thrud.tools.bench.attention.cases import Batch, Case, Heads
from thrud.tools.bench.attention.suites import SUITES

KIND, VERSION = "thrud bench attention", 1
PLAIN_READ = "plain read"
_MAX_FILE_BYTES = 64 << 20


@dataclass
class Measurement:
    suite: str
    case: Case
    format: str
    kernel: str  # A variant of Thrud, a peer, or PLAIN_READ.
    us: float | None = None  # None if it failed.
    error: float | None = None  # The worst request's relative L2 error.
    bytes: int = 0  # Of the cache, that the call must read.
    setting: str = ""
    tried: dict[str, float | str] = field(default_factory=dict)  # A rough time, or why not.
    failure: str = ""


@dataclass
class Results:
    machine: dict[str, Any]  # Hardware, versions and the options that apply to every case.
    measurements: list[Measurement] = field(default_factory=list)
    read_bytes_per_us: float | None = None
    matmul_flops_per_us: float | None = None
    stopped: str = ""  # Why the run ended early.

    @property
    def gpu(self) -> bool:
        return bool(self.machine["device"] != "cpu")

    @property
    def failures(self) -> list[Measurement]:
        return [measurement for measurement in self.measurements if measurement.failure]

    def save(self, path: Path) -> None:
        rows = [vars(row) | {"case": _case_to_json(row.case)} for row in self.measurements]
        document = {"kind": KIND, "version": VERSION} | vars(self) | {"measurements": rows}
        write_output(
            path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n", json_kind(KIND)
        )

    @classmethod
    def load(cls, path: Path) -> Results:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        try:
            if len(content) > _MAX_FILE_BYTES:
                raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MiB")
            document = json.loads(content)
            if not isinstance(document, dict) or document.pop("kind", None) != KIND:
                raise ValueError(f"it was not saved by `{KIND} --json`")
            if (version := document.pop("version")) != VERSION:
                raise ValueError(f"it has version {version}, and this release reads {VERSION}")
            rows = [_measurement_from_json(row) for row in document.pop("measurements")]
            results = cls(measurements=rows, **document)
            for name in ("device", "hardware"):
                if name not in results.machine:
                    raise KeyError(name)
        except KeyError as error:
            raise ValueError(f"cannot read results from {path}: {error} is missing") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot read results from {path}: {error}") from None
        return results


def _case_to_json(case: Case) -> dict[str, Any]:
    return asdict(case) | {"heads": str(case.heads), "batch": case.batch.name}


def _measurement_from_json(row: dict[str, Any]) -> Measurement:
    case = row["case"]
    parsed = {"heads": Heads.parse(case["heads"]), "batch": Batch.parse(case["batch"])}
    row["case"] = Case(**(case | parsed))
    measurement = Measurement(**row)
    if measurement.suite not in SUITES:
        raise ValueError(f"suite {measurement.suite!r} is not known")
    if measurement.us is not None and not 0 < measurement.us < math.inf:
        raise ValueError(f"a time is {measurement.us}")
    return measurement
