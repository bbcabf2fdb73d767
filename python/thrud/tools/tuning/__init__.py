"""`thrud tune`: finds the fastest kernel and settings for each shape, and saves a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from thrud._core import linear_table
from thrud._files.outputs import check_output, json_kind, write_output
from thrud.tools.common.linear_shapes import Shape
from thrud.tools.common.linear_workload import Bench, check_rows
from thrud.tools.tuning.search import Finding, search

ROWS = (1, 2, 4, 8, 16, 32, 64)


def table_path(bench: Bench, given: Path | None) -> Path:
    """Where to save: the given file, or else the one that later runs find by themselves."""
    if given is None:
        given = linear_table.users_path(bench.device)
        given.parent.mkdir(parents=True, exist_ok=True)
    check_output(given, json_kind(linear_table.KIND))
    return given


def tune(
    bench: Bench, shapes: Sequence[Shape], path: Path, rows: Sequence[int] = ROWS
) -> Iterator[Finding]:
    """Adds to the table at `path`, saving after each shape. A file that it cannot read is kept."""
    check_rows(rows)

    def saved() -> linear_table.Entries:
        return linear_table.read(path, bench.device) if path.exists() else {}

    def findings() -> Iterator[Finding]:
        for shape in shapes:
            found = list(search(bench, shape, sorted(set(rows))))
            # A new entry also voids the old one for a residual.
            stale = {each.key._replace(residual=True) for each in found}
            entries = {key: plan for key, plan in saved().items() if key not in stale}
            entries |= {each.key: each.plan for each in found}
            write_output(
                path, linear_table.serialize(entries, bench.device), json_kind(linear_table.KIND)
            )
            linear_table.forget()
            yield from found

    saved()
    return findings()
