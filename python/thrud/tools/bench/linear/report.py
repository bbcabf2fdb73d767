"""Measurements as lines of text."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from thrud.tools.bench.linear.session import KDA, Measurement

KIND = "thrud bench linear"

_LARGE_BYTES = 32 << 20
_COLUMNS = "{:<26} {:>4} {:>6} {:>9} {:>9} {:>9} {:>9} {:>8} {:>8}"

HEADER = (
    "Microseconds a call. `thrud` marks its weights constant, and `unmarked` does not.\n\n"
    + _COLUMNS.format(
        "N x K", "rows", "kernel", "thrud", "unmarked", "torch", "read", "speed-up", "of read"
    )
)


def line(each: Measurement) -> str:
    times = each.thrud_us, each.unmarked_us, each.torch_us, each.read_us
    ratios = f"{each.torch_us / each.thrud_us:.2f}", f"{each.read_us / each.thrud_us:.0%}"
    return _COLUMNS.format(
        each.case, each.rows, each.kernel, *(f"{us:.2f}" for us in times), *ratios
    )


def summary(measurements: Sequence[Measurement]) -> Iterator[str]:
    yield from _plain_summary(measurements)
    for format in dict.fromkeys(each.case.partition(":")[2] for each in measurements):
        cases = [each for each in measurements if each.case.endswith(f":{format}")]
        groups = {
            "to 16 rows": [each for each in cases if each.rows <= 16],
            "beyond": [each for each in cases if each.rows > 16],
        }
        shares = [
            f"{geometric_mean(each.read_us / each.thrud_us for each in group):.0%} {label}"
            for label, group in groups.items()
            if group
        ]
        if shares:
            yield f"{format}: of a read, {' and '.join(shares)} (geometric means)"


def _plain_summary(measurements: Sequence[Measurement]) -> Iterator[str]:
    """Of the cases with a single 16-bit weight."""
    plain = [each for each in measurements if each.case != KDA and ":" not in each.case]
    if not plain:
        return
    for name in "thrud", "unmarked":
        us = {each: getattr(each, f"{name}_us") for each in plain}
        gains = {each: each.torch_us / us[each] for each in plain}
        mean = geometric_mean(gains.values())
        text = f"{name}: speed-up {mean:.2f} (geometric mean of {len(plain)})"
        text += f", least {_least(gains, '.2f')}"
        shares = {
            each: each.read_us / us[each] for each in plain if each.weight_bytes >= _LARGE_BYTES
        }
        yield text + (
            f"; from 32 MiB up, at least {_least(shares, '.1%')} of a read" if shares else ""
        )


def _least(ratios: dict[Measurement, float], style: str) -> str:
    worst = min(ratios, key=ratios.__getitem__)
    return f"{ratios[worst]:{style}} ({worst.case}, M = {worst.rows})"
