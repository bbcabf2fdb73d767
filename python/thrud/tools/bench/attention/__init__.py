"""`thrud bench attention`. Users import it as `thrud.bench.attention`."""

from collections.abc import Callable, Sequence

from thrud.tools.bench.attention.cases import Batch, Heads
from thrud.tools.bench.attention.results import Results
from thrud.tools.bench.attention.suites import SUITES, Options

__all__ = ["SUITES", "Batch", "Heads", "Options", "Results", "run"]


def run(
    suites: Sequence[str] = ("grid",),
    options: Options | None = None,
    progress: Callable[[Results], None] | None = None,
) -> Results:
    """Checks and times every case of the suites, calling `progress` after each group of cases.

    A kernel that fails or gives a wrong result is recorded as a failure, and the run goes on.
    """
    from thrud.tools.bench.attention.session import Session

    return Session(options or Options()).run(suites, progress)
