"""Saved runs of any benchmark, reduced to one time for each case, to plot or to compare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from thrud._files.reading import reading
from thrud.tools.bench.attention.results import Results
from thrud.tools.common.figures import drawing, literal
from thrud.tools.common.results import Run

MAX_CHART_CASES = 400


@dataclass(frozen=True)
class Timings:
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


def load(path: Path) -> Timings:
    with reading(path):
        run = Run.load(path, _READERS)
        unit, reader = _READERS[run.kind]
        times = reader(run)
        if not times or not all(1e-6 < time < 1e15 for time in times.values()):
            raise ValueError("it has no times, or one that is not a positive number")
    versions = (f"{name} {x}" for name, x in run.machine.get("versions", {}).items() if x)
    machine = ", ".join([run.machine.get("hardware", "hardware not recorded"), *versions])
    return Timings(path, run.kind, machine, unit, times)


def compare(first: Timings, second: Timings) -> Comparison:
    if first.kind != second.kind:
        raise ValueError(f"{first.path} is from {first.kind}, but {second.path} from {second.kind}")
    speedups = {c: time / second.times[c] for c, time in first.times.items() if c in second.times}
    if not speedups:
        raise ValueError(f"{first.path} and {second.path} have no case in common")
    unmatched = len(first.times.keys() ^ second.times.keys())
    return Comparison(speedups, geometric_mean(speedups.values()), unmatched)


def draw(runs: Sequence[Timings], path: Path) -> None:
    """A mark for each run's time in each case, on a logarithmic axis."""
    cases = list(dict.fromkeys(case for run in runs for case in run.times))
    if len(cases) > MAX_CHART_CASES:
        raise ValueError(
            f"a chart holds {MAX_CHART_CASES} cases, and these results have {len(cases)}"
        )
    with drawing(path, width=10, height=1.8 + 0.22 * len(cases)) as figure:
        axes = figure.subplots()
        for run, marker in zip(runs, "ox", strict=False):
            times = [run.times.get(case, math.nan) for case in cases]
            label = literal(f"{run.path.name}: {run.machine}")
            axes.plot(times, range(len(cases)), marker, label=label)
        axes.set_yticks(range(len(cases)), list(map(literal, cases)), fontsize=8)
        axes.set(xscale="log", xlabel=f"{runs[0].unit} (less is better)", ylim=(len(cases), -1))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside upper center", frameon=False, fontsize=8)


def _attention(run: Run) -> dict[str, float]:
    rows = (row for row in Results.from_run(run).measurements if row.kernel.startswith("thrud"))
    return {
        f"{row.suite}: {row.format} {row.case}{row.kernel.removeprefix('thrud')}": row.us
        for row in rows
        if row.us is not None
    }


def _linear(run: Run) -> dict[str, float]:
    return {f"{row['case']}, M = {row['rows']}": row["thrud_us"] for row in run.measurements}


def _serve(run: Run) -> dict[str, float]:
    label = "{setup}: {concurrency} x {context}, {drafts} drafts"
    return {label.format_map(row): 1e3 / row["tokens_per_second"] for row in run.measurements}


def _engine(run: Run) -> dict[str, float]:
    return {f"{row['engine']}: {row['case']}": row["step_ms"] for row in run.measurements}


_READERS = {
    "thrud bench attention": ("microseconds a call", _attention),
    "thrud bench linear": ("microseconds a call", _linear),
    "thrud bench engine": ("milliseconds a step", _engine),
    "thrud bench serve": ("milliseconds a token", _serve),
}
