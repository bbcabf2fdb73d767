"""Whether a format is closer to the unquantised model than stock fp8, and how sure that is."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Neighbouring tokens err together, so the unit of evidence is a stretch of a passage.
STRETCHES = 16
_STUDENTS_T = 2.131  # For 95%, with STRETCHES - 1 degrees of freedom.


@dataclass(frozen=True)
class Verdict:
    name: str
    kl_ratio: float  # Over stock fp8's. `low` and `high` bound its 95% interval.
    low: float
    high: float
    bytes_ratio: float

    def __str__(self) -> str:
        finding = "cannot be told from"
        if self.high < 1 or self.low > 1:
            finding = "is more accurate than" if self.high < 1 else "is less accurate than"
        ratio, low, high = (f"{x:.{2 + (x < 0.1)}f}" for x in (self.kl_ratio, self.low, self.high))
        return (
            f"{self.name} {finding} stock fp8: {ratio} times its KL (95% interval {low} to "
            f"{high}), in {self.bytes_ratio:.0%} of its bytes."
        )


def kl_ratio(ours: Sequence[float], stock: Sequence[float]) -> tuple[float, float, float] | None:
    """The ratio of two sums over the same stretches, and its 95% interval, by the jackknife.

    None if leaving a stretch out leaves a sum that is 0 or not finite.
    """
    without = [(sum(ours) - a, sum(stock) - b) for a, b in zip(ours, stock, strict=True)]
    if not all(0 < total < math.inf for pair in without for total in pair):
        return None
    logarithms = [math.log(a / b) for a, b in without]
    spread = math.exp(_STUDENTS_T * math.sqrt((STRETCHES - 1) * statistics.pvariance(logarithms)))
    ratio = sum(ours) / sum(stock)
    return ratio, ratio / spread, ratio * spread
