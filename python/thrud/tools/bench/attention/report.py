"""Turns results into ratios and tables."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean, mean
from typing import NamedTuple

from thrud.tools.bench.attention.cases import Case
from thrud.tools.bench.attention.results import PLAIN_READ, Measurement, Results
from thrud.tools.bench.attention.suites import SHORT_CASE, SUITES, THRUD


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Times:
    """One suite's successful measurements."""

    def __init__(self, results: Results, suite: str) -> None:
        self.results, self.suite = results, SUITES[suite]
        rows = [row for row in results.measurements if row.suite == suite]
        self.cases = sorted(dict.fromkeys(row.case for row in rows), key=_listing_order(rows))
        self.formats = list(dict.fromkeys(row.format for row in rows if row.kernel == THRUD.name))
        self._rows: dict[tuple[Case, str], dict[str, Measurement]] = defaultdict(dict)
        for row in rows:
            if row.us is not None:
                self._rows[row.case, row.format][row.kernel] = row

    def us(self, case: Case, format: str, kernel: str = THRUD.name) -> float | None:
        row = self._rows[case, format].get(kernel)
        return row.us if row else None

    def peer_format(self, format: str) -> str:
        return self.suite.peer_format(format, self.results.gpu)

    def best_peer(self, case: Case, format: str) -> Measurement | None:
        """The fastest of the peers that Thrud's `format` is compared with."""
        rows = self._rows[case, self.peer_format(format)]
        peers = [rows[name] for name in rows.keys() - {THRUD.name, PLAIN_READ}]
        return min(peers, key=lambda row: row.us or 0, default=None)

    def speedup(self, case: Case, format: str) -> float | None:
        own, peer = self._rows[case, format].get(THRUD.name), self.best_peer(case, format)
        return _ratio(own.peer_us or peer.us, own.us) if own and peer else None

    def share_of_read(self, case: Case, format: str) -> float | None:
        return _ratio(self.us(case, format, PLAIN_READ), self.us(case, format))

    def fixed_cost(self, format: str) -> float | None:
        """What a short call takes beyond its work."""
        us, work = self.us(SHORT_CASE, format), self._work_us(SHORT_CASE, format)
        return None if us is None or work is None else max(us - work, 0)

    def excess(self, case: Case, format: str) -> float | None:
        """The call's time divided by its bound, which is its work plus the fixed cost."""
        work, fixed = self._work_us(case, format), self.fixed_cost(format)
        return (
            None if work is None or fixed is None else _ratio(self.us(case, format), work + fixed)
        )

    def _work_us(self, case: Case, format: str) -> float | None:
        row = self._rows[case, format].get(THRUD.name)
        read_rate, matmul_rate = self.results.read_bytes_per_us, self.results.matmul_flops_per_us
        if not (row and read_rate and matmul_rate):
            return None
        return max(row.bytes / read_rate, case.flops / matmul_rate)


def _listing_order(rows: list[Measurement]) -> Callable[[Case], tuple[int, ...]]:
    """Cases run in the order that shares most data, but read better by heads and query tokens."""
    heads = list(dict.fromkeys(row.case.heads for row in rows))
    return lambda case: (heads.index(case.heads), case.window or 0, case.page_size, case.q_len)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator


def _cell(value: float | None, style: str = "{:.1f}") -> str:
    return "-" if value is None else style.format(value)


class _Metric(NamedTuple):
    name: str
    value: Callable[[Case, str], float | None]
    style: str
    worst: Callable[..., Case] = max
    average: Callable[[list[float]], float] = geometric_mean


def _metrics(times: Times, suite: str) -> Iterator[_Metric]:
    if times.suite.read:
        yield _Metric("of read", times.share_of_read, "{:.0%}", min)
    if times.suite.peers and times.results.machine.get("peers"):
        yield _Metric("over peer", times.speedup, "{:.2f}x", min)
    if suite == "cliffs":
        yield _Metric("over bound", times.excess, "{:.2f}x")

    def ratio(first: str, second: str, case: Case, format: str) -> float | None:
        return _ratio(times.us(case, format, first), times.us(case, format, second))

    def added(kernel: str, case: Case, format: str) -> float | None:
        base, more = times.us(case, format), times.us(case, format, kernel)
        return None if base is None or more is None else more - base

    other = times.suite.variants[-1].name
    if suite == "invariance":
        yield _Metric("invariant / default", partial(ratio, other, THRUD.name), "{:.2f}x")
    elif suite == "mixed":
        yield _Metric("together / apart", partial(ratio, THRUD.name, other), "{:.2f}x")
    elif suite == "masks":
        for variant in times.suite.variants[1:]:
            name = variant.name.removeprefix("thrud, ")
            yield _Metric(name, partial(ratio, variant.name, THRUD.name), "{:.2f}x")
    elif suite in ("append", "behind"):
        for variant in times.suite.variants[1:]:
            name = variant.name.removeprefix("thrud, ").removeprefix("with ")
            yield _Metric(f"{name} adds", partial(added, variant.name), "{:+.1f}", average=mean)


def _case_table(times: Times, suite: str, metrics: list[_Metric]) -> Table:
    header, rows = ["case"], [[str(case)] for case in times.cases]

    def add_column(name: str, cell: Callable[[Case], str]) -> None:
        header.append(name)
        for row, case in zip(rows, times.cases, strict=True):
            row.append(cell(case))

    def peer_cell(format: str, case: Case) -> str:
        peer = times.best_peer(case, format)
        return f"{peer.us:.1f} {peer.kernel}" if peer else "-"

    def metric_cell(metric: _Metric, format: str, case: Case) -> str:
        return _cell(metric.value(case, format), metric.style)

    for format in times.formats:
        for metric in (_Metric(format, times.us, "{:.1f}"), *metrics):
            add_column(metric.name, partial(metric_cell, metric, format))
    if any(metric.value == times.speedup for metric in metrics):
        for theirs, ours in {times.peer_format(f): f for f in times.formats}.items():
            add_column(f"best {theirs} peer", partial(peer_cell, ours))
    return Table(f"{suite}: microseconds a call", header, rows)


def _host_table(times: Times) -> Table:
    names = [variant.name for variant in times.suite.variants]
    rows = [
        [f"{case}, {format}", *(_cell(times.us(case, format, name)) for name in names)]
        for case in times.cases
        for format in times.formats
    ]
    return Table("host: microseconds of host time for an eager call", ["case", *names], rows)


def _summary_table(times: Times, suite: str, metrics: list[_Metric]) -> Table:
    rows = []
    for metric in metrics:
        for format in times.formats:
            found = {case: metric.value(case, format) for case in times.cases}
            values = {case: value for case, value in found.items() if value is not None}
            if not values:
                continue
            name = f"{format} {metric.name}"
            if metric.value == times.speedup:
                name = f"{format} over the best {times.peer_format(format)} peer"
            worst = metric.worst(values, key=values.__getitem__)
            figures = metric.average(list(values.values())), values[worst]
            cells = [metric.style.format(figure) for figure in figures]
            rows.append([name, *cells, str(worst), f"{len(values)} of {len(found)}"])
    average = "mean" if metrics[0].average is mean else "geometric mean"
    return Table(f"{suite}: summary", ["", average, "worst", "at", "cases"], rows)


def _bound_table(times: Times) -> Table:
    results = times.results
    rows = [
        ["plain read", _cell(_ratio(results.read_bytes_per_us, 1e3), "{:.1f} GB/s")],
        ["matmul", _cell(_ratio(results.matmul_flops_per_us, 1e6), "{:.2f} TFLOP/s")],
        *([f"{f} fixed cost", _cell(times.fixed_cost(f), "{:.1f} us")] for f in times.formats),
    ]
    title = "cliffs: bound = max(bytes / read rate, arithmetic / matmul rate) + fixed cost"
    return Table(title, ["", "measured"], rows)


def tables(results: Results) -> Iterator[Table]:
    for suite in dict.fromkeys(row.suite for row in results.measurements):
        times = Times(results, suite)
        if times.suite.host_time:
            yield _host_table(times)
            continue
        metrics = list(_metrics(times, suite))
        yield _case_table(times, suite, metrics)
        if suite == "cliffs":
            yield _bound_table(times)
        if metrics:
            yield _summary_table(times, suite, metrics)


def heading(results: Results) -> str:
    """The machine, the versions and the options of a run, in one line."""
    machine = results.machine
    facts = [machine["hardware"]]
    facts += [f"{name} {machine[name]}" for name in ("threads", "platform") if machine.get(name)]
    facts += [name for name in ("batch_invariant", "append") if machine.get(name)]
    facts += [f"{name} {x}" for name, x in machine.get("versions", {}).items() if x]
    return f"{', '.join(facts)}; peers: {', '.join(machine.get('peers', ())) or 'none'}"


def failures(results: Results) -> list[str]:
    """One line for each cause."""
    causes = defaultdict(list)
    for row in results.failures:
        causes[f"{row.kernel} {row.format}".strip(), row.failure].append(row.case)
    lines = [
        f"{kernel} failed at {cases[0]}"
        + (f" and {len(cases) - 1} more" if cases[1:] else "")
        + f": {failure}"
        for (kernel, failure), cases in causes.items()
    ]
    return lines + ([f"The run stopped early: {results.stopped}"] if results.stopped else [])
