"""A run's measurements, and the JSON file that keeps them."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from thrud._files.reading import checked, reading
from thrud.tools.bench.attention.cases import Batch, Case, Heads
from thrud.tools.bench.attention.suites import SUITES
from thrud.tools.common.results import Run

KIND = "thrud bench attention"
PLAIN_READ = "plain read"


@dataclass
class Measurement:
    suite: str
    case: Case
    format: str
    kernel: str  # A variant of Thrud, a peer, or PLAIN_READ.
    us: float | None = None  # None if it failed.
    error: float | None = None  # The worst request's relative L2 error.
    bytes: int = 0  # How much of the cache the call must read.
    setting: str = ""
    tried: dict[str, float | str] = field(default_factory=dict)  # Each setting's time or failure.
    failure: str = ""
    peer_us: float | None = None  # On the CPU: the peer's time, in turns with this call.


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
        facts = {name: vars(self)[name] for name in _FACTS}
        Run(KIND, self.machine, rows, facts).save(path)

    @classmethod
    def load(cls, path: Path) -> Results:
        with reading(path):
            return cls.from_run(Run.load(path, [KIND]))

    @classmethod
    def from_run(cls, run: Run) -> Results:
        for name in "device", "hardware":
            if name not in run.machine:
                raise KeyError(name)
        results = checked(cls, {**run.facts, "machine": run.machine})
        results.measurements = list(map(_measurement_from_json, run.measurements))
        return results


_FACTS = "read_bytes_per_us", "matmul_flops_per_us", "stopped"


def _case_to_json(case: Case) -> dict[str, Any]:
    return asdict(case) | {"heads": str(case.heads), "batch": case.batch.name}


def _measurement_from_json(row: dict[str, Any]) -> Measurement:
    case = row["case"]
    parsed = {"heads": Heads.parse(case["heads"]), "batch": Batch.parse(case["batch"])}
    measurement = checked(Measurement, row | {"case": case | parsed})
    heads, lengths = filter(None, measurement.case.heads), measurement.case.lengths
    if max(*heads, *lengths, measurement.bytes) >= 2**63:
        raise ValueError("a size does not fit 64 bits")
    if measurement.suite not in SUITES:
        raise ValueError(f"suite {measurement.suite!r} is not known")
    for us in measurement.us, measurement.peer_us:
        if us is not None and not 1e-6 < us < 1e15:
            raise ValueError(f"a time is {us}")
    return measurement
