"""Times Thrud's attention beside a plain read of the same bytes and the installed peers.

    from thrud.bench.attention import Options, report, run

    results = run(["grid"], Options(formats=("fp6",)))
    tables = report.tables(results)

torch is imported only once `run` is called.
"""

from collections.abc import Callable, Sequence

from thrud.bench.attention.cases import Batch, Heads
from thrud.bench.attention.results import Results
from thrud.bench.attention.suites import SUITES, Options

__all__ = ["SUITES", "Batch", "Heads", "Options", "Results", "run"]


def run(
    suites: Sequence[str] = ("grid",),
    options: Options | None = None,
    progress: Callable[[Results], None] | None = None,
) -> Results:
    """Checks and times every case of the suites, calling `progress` after each group of cases.

    A kernel that fails or gives a wrong result is recorded as a failure, and the run goes on.
    """
    from thrud.bench.attention.session import Session

    return Session(options or Options()).run(suites, progress)
