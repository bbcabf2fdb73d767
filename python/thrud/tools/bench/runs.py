"""Saved runs of any benchmark, reduced to one time for each case, to plot or to compare."""

import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from thrud._files.outputs import FIGURE, write_output
from thrud.tools.bench.attention.results import Results

MAX_BYTES = 64 * 2**20
MAX_CHART_CASES = 400

_FILE_TYPES = "svg", "png", "pdf"
_VERSION = 1


@dataclass(frozen=True)
class Run:
    path: Path
    kind: str
    machine: str
    unit: str
    times: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    speedups: dict[str, float]  # The first run's time over the second's.
    geometric_mean: float
    unmatched: int  # Cases that only one run has.


def load(path: Path) -> Run:
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 2**20} MiB")
        document = json.loads(path.read_bytes())
        kind = document.get("kind") if isinstance(document, dict) else None
        if kind not in _READERS:
            raise ValueError("it was not saved by the --json of bench attention, linear or serve")
        if (version := document["version"]) != _VERSION:
            raise ValueError(f"it has version {version}, and this release reads {_VERSION}")
        unit, reader = _READERS[kind]
        times = reader(path, document)
        if not times or not all(0 < time < math.inf for time in times.values()):
            raise ValueError("it has no times, or one that is not a positive number")
        return Run(path, kind, _machine(document.get("machine", {})), unit, times)
    except KeyError as error:
        raise ValueError(f"cannot read results from {path}: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = str(error).removeprefix(f"cannot read results from {path}: ")
        raise ValueError(f"cannot read results from {path}: {reason}") from None


def compare(first: Run, second: Run) -> Comparison:
    if first.kind != second.kind:
        raise ValueError(f"{first.path} is from {first.kind}, but {second.path} from {second.kind}")
    speedups = {c: time / second.times[c] for c, time in first.times.items() if c in second.times}
    if not speedups:
        raise ValueError(f"{first.path} and {second.path} have no case in common")
    unmatched = len(first.times.keys() ^ second.times.keys())
    return Comparison(speedups, geometric_mean(speedups.values()), unmatched)


def draw(runs: Sequence[Run], path: Path) -> None:
    """A mark for each run's time in each case, on a logarithmic axis."""
    file_type = path.suffix.lower().removeprefix(".")
    if file_type not in _FILE_TYPES:
        raise ValueError(f"{path} must end in one of .{', .'.join(_FILE_TYPES)}")
    cases = list(dict.fromkeys(case for run in runs for case in run.times))
    if len(cases) > MAX_CHART_CASES:
        raise ValueError(
            f"a chart holds {MAX_CHART_CASES} cases, and these results have {len(cases)}"
        )
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(10, 1.8 + 0.22 * len(cases)), layout="constrained")
        axes = figure.subplots()
        for run, marker in zip(runs, "ox", strict=False):
            times = [run.times.get(case, math.nan) for case in cases]
            axes.plot(times, range(len(cases)), marker, label=f"{run.path.name}: {run.machine}")
        axes.set_yticks(range(len(cases)), cases, fontsize=8)
        axes.set(xscale="log", xlabel=f"{runs[0].unit} (less is better)", ylim=(len(cases), -1))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside upper center", frameon=False, fontsize=8)
        image = io.BytesIO()
        figure.savefig(image, format=file_type, dpi=120)
    write_output(path, image.getvalue(), FIGURE)


def _machine(machine: dict[str, Any]) -> str:
    versions = (f"{name} {version}" for name, version in machine.get("versions", {}).items())
    return ", ".join([str(machine.get("hardware", "hardware not recorded")), *versions])


def _attention(path: Path, document: dict[str, Any]) -> dict[str, float]:
    rows = (row for row in Results.load(path).measurements if row.kernel.startswith("thrud"))
    return {
        f"{row.suite}: {row.format} {row.case}{row.kernel.removeprefix('thrud')}": row.us
        for row in rows
        if row.us is not None
    }


def _linear(path: Path, document: dict[str, Any]) -> dict[str, float]:
    return {
        f"{row['case']}, M = {row['rows']}": row["thrud_us"] for row in document["measurements"]
    }


def _serve(path: Path, document: dict[str, Any]) -> dict[str, float]:
    label = "{setup}: {concurrency} x {context}, {drafts} drafts"
    return {label.format_map(row): 1e3 / row["tokens_per_second"] for row in document["results"]}


_READERS = {
    "thrud bench attention": ("microseconds a call", _attention),
    "thrud bench linear": ("microseconds a call", _linear),
    "thrud bench serve": ("milliseconds a token", _serve),
}
