"""`thrud verify`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from thrud.cli import choices
from thrud.cli.quiet import without_advice_on_int4
from thrud.cli.tables import print_table
from thrud.tools.common.results import to_json

if TYPE_CHECKING:
    from thrud.tools.verify import Check, Report

_FAILURES_SHOWN = 20


def verify(
    device: choices.Device = None,
    kv: Annotated[
        str, typer.Option(help=f"Any of {choices.FORMATS}, with commas. By default all.")
    ] = "",
    speed: Annotated[bool, typer.Option(help="Also time Thrud beside a plain read.")] = True,
    as_json: choices.AsJson = False,
) -> None:
    """Check every format and feature on this machine, and then its speed.

    Example: thrud verify --kv fp6,fp8
    """
    from thrud.tools.bench import summary
    from thrud.tools.verify import run

    with without_advice_on_int4(), Console(stderr=True).status("Checking") as status:
        report = run(
            device,
            kv.lower().replace(",", " ").split(),
            timing=summary.measure if speed else None,
            progress=lambda doing: status.update(f"Checking {doing}"),
        )
    if as_json:
        print(to_json("thrud verify", {"passed": not report.failures} | vars(report)))
    else:
        _print(report)
    if report.failures:
        raise typer.Exit(1)


def _print(report: "Report") -> None:
    from thrud.tools.verify.scene import TOLERANCE

    print(f"Worst relative error, from float64 over the stored values. {TOLERANCE:.0%} passes.\n")
    for group in "attention", "linear":
        checks = [check for check in report.checks if check.group == group]
        formats = list(dict.fromkeys(check.format for check in checks))
        rows = [
            [feature, *(_cell(checks, feature, format) for format in formats)]
            for feature in dict.fromkeys(check.feature for check in checks)
        ]
        print_table([group, *formats], rows)
        print()
    speeds = [
        (s.case, f"{s.us:,.1f}", f"{s.bytes / s.us / 1e3:,.1f}", f"{s.read_us / s.us:.0%}")
        for s in report.speeds
        if s.us and s.read_us
    ]
    if speeds:
        print_table(("speed", "us a call", "GB/s", "of a plain read"), speeds)
        print()

    print("For a bug report, paste all of this output.")
    machine = dict(report.machine)
    machine["versions"] = ", ".join(f"{k} {v}" for k, v in machine["versions"].items())
    machine["built_for"] = ", ".join(machine["built_for"]) or "the CPU alone"
    for name, value in machine.items():
        print(f"  {name.replace('_', ' '):<17}{value}")
    failures = report.failures
    for line in failures[:_FAILURES_SHOWN]:
        print(f"  {'wrong':<17}{line}")
    total = len(report.checks)
    print(
        f"\nFAILED: {len(failures)} of {total} checks"
        if failures
        else f"\nPassed all {total} checks."
    )


def _cell(checks: list["Check"], feature: str, format: str) -> str:
    from thrud.tools.verify.attention import STORAGE

    own = [check for check in checks if (check.feature, check.format) == (feature, format)]
    if any(check.failure for check in own):
        return "WRONG"
    if own and feature == STORAGE:  # Its figure is what the format rounds away, and no fault.
        return "ok"
    return f"{max(check.error or 0 for check in own):.2%}" if own else "-"
