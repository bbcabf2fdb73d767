"""Times Thrud's attention beside a plain read of the same bytes and the installed peers.

    from thrud.bench.attention import Options, report, run

    results = run(["grid"], Options(formats=("fp6",)))
    tables = report.tables(results)

torch is imported only once `run` is called.
"""

from thrud.tools.bench.attention import SUITES, Batch, Heads, Options, Results, report, run

__all__ = ["SUITES", "Batch", "Heads", "Options", "Results", "report", "run"]
