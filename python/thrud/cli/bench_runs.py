"""`thrud bench plot` and `thrud bench compare`."""

from pathlib import Path
from typing import Annotated

import typer

from thrud.cli import choices
from thrud.cli.tables import print_table
from thrud.tools.common.results import to_json

Saved = Annotated[Path, typer.Argument(help="Saved by a benchmark's --json.")]


def plot(
    files: Annotated[
        list[Path],
        typer.Argument(help="Saved by a benchmark's --json. Several if from `thrud bench engine`."),
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="An .svg, .png or .pdf file.")],
) -> None:
    """Draw Thrud's times from a saved run, or what whole engines gain over the first of them.

    Example: thrud bench plot run.json -o run.svg
    """
    from thrud.tools.bench import runs
    from thrud.tools.bench.engine import chart, results

    if len(files) == 1 and (run := runs.load(files[0])).kind != results.KIND:
        runs.draw([run], out)
    else:
        chart.draw([chart.load(file) for file in files], out)


def compare(
    before: Saved,
    after: Saved,
    chart: Annotated[Path | None, typer.Option(help="Draw both, as .svg, .png or .pdf.")] = None,
    as_json: choices.AsJson = False,
) -> None:
    """Compare Thrud's times in two saved runs, case by case.

    Example: thrud bench compare before.json after.json --chart change.svg
    """
    from thrud.tools.bench import runs

    first, second = runs.load(before), runs.load(after)
    result = runs.compare(first, second)
    if chart is not None:
        runs.draw([first, second], chart)
    if as_json:
        machines = {"before": first.machine, "after": second.machine}
        print(to_json("thrud bench compare", machines | vars(result)))
        return
    print(f"before  {first.machine}\nafter   {second.machine}\n")
    rows = [
        (case, f"{first.times[case]:,.2f}", f"{second.times[case]:,.2f}", f"{speedup:.2f}x")
        for case, speedup in result.speedups.items()
    ]
    print_table((first.unit, "before", "after", "speed-up"), rows)
    least = min(result.speedups, key=result.speedups.__getitem__)
    print(
        f"\nGeometric mean {result.geometric_mean:.2f}x; "
        f"least {result.speedups[least]:.2f}x ({least})."
    )
    if result.unmatched:
        print(f"Cases in only one of the runs: {result.unmatched}.")
