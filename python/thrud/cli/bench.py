"""`thrud bench attention` and `thrud bench report`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from thrud._files.outputs import check_output, json_kind
from thrud.cli import choices
from thrud.tools.bench.attention import SUITES, Batch, Heads, Options, Results, chart, run
from thrud.tools.bench.attention.report import failures, heading, tables


def _list_option(flag: str, example: str, help: str) -> Any:
    return typer.Option(flag, metavar=example, help=help, show_default=False)


def _items(values: list[str] | None) -> list[str]:
    """A list option may be repeated, or hold several values joined by commas."""
    return [item.strip().lower() for value in values or () for item in value.split(",")]


def _numbers(flag: str, values: list[str] | None) -> list[int]:
    try:
        return [int(item) for item in _items(values)]
    except ValueError:
        raise ValueError(f"{flag} takes whole numbers, not {','.join(values or ())!r}") from None


def attention(
    suites: Annotated[
        list[str] | None, _list_option("--suite", "grid,...", f"Any of {', '.join(SUITES)}.")
    ] = None,
    heads: Annotated[
        list[str] | None, _list_option("--heads", "32/8/128,...", "Query heads/KV heads/head dim.")
    ] = None,
    q_lens: Annotated[
        list[str] | None, _list_option("--q", "1,4,...", "Query tokens of each request.")
    ] = None,
    batches: Annotated[
        list[str] | None,
        _list_option("--batch", "8x32K,...", "Such as 8x32K, ragged, or 1x32K:2048+32x8K."),
    ] = None,
    formats: Annotated[
        list[str] | None,
        _list_option("--kv", "fp6,...", f"Any of {choices.FORMATS}. By default fp6, fp8, bf16."),
    ] = None,
    page_sizes: Annotated[
        list[str] | None, _list_option("--page-size", "128,...", "Of Thrud's cache.")
    ] = None,
    windows: Annotated[list[str] | None, _list_option("--window", "N,...", "Sliding.")] = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Call Thrud with batch_invariant=True.")
    ] = False,
    append: Annotated[
        bool, typer.Option("--append", help="Have Thrud also store the step's K and V.")
    ] = False,
    peers: Annotated[bool, typer.Option(help="Time the installed peers too.")] = True,
    device: Annotated[str | None, typer.Option(help=choices.DEVICE)] = None,
    threads: Annotated[int | None, typer.Option(help="On the CPU, for Thrud and SDPA.")] = None,
    platform: Annotated[
        str | None,
        typer.Option(help=f"portable, avx2 or avx512; or a GPU's tiles: {choices.PLATFORMS}."),
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Save the results here as they come.")] = None,
) -> None:
    """Check and time attention, beside a plain read of the same bytes and the installed peers.

    Example: thrud bench attention --heads 32/8/128 --batch 1x8K --kv fp6 --json run.json
    """
    options = Options(
        heads=[Heads.parse(item) for item in _items(heads)],
        q_lens=_numbers("--q", q_lens),
        batches=[Batch.parse(item) for item in _items(batches)],
        page_sizes=_numbers("--page-size", page_sizes),
        windows=_numbers("--window", windows),
        formats=_items(formats) or Options.formats,
        batch_invariant=batch_invariant,
        append=append,
        peers=peers,
        device=device,
        threads=threads,
        platform=platform,
    )
    if json:
        check_output(json, json_kind("thrud bench attention"))

    def progress(results: Results) -> None:
        if json:
            results.save(json)
        if sys.stderr.isatty():
            print(f"{len(results.measurements)} measurements", end="\r", file=sys.stderr)

    results = run(_items(suites) or ["grid"], options, progress)
    _print(results)
    if json:
        results.save(json)
    if failures(results):
        raise typer.Exit(1)


def report(
    file: Annotated[Path, typer.Argument(help="From `thrud bench attention --json`.")],
    chart_path: Annotated[
        Path | None, typer.Option("--chart", help="Also draw the grid, as SVG, PNG or PDF.")
    ] = None,
) -> None:
    """Print saved attention results again.

    Example: thrud bench report run.json --chart run.svg
    """
    results = Results.load(file)
    if chart_path:
        chart.draw(results, chart_path)
    _print(results)


def _print(results: Results) -> None:
    console = Console(width=400, markup=False, emoji=False, highlight=False)  # Never cut a figure.
    console.print(heading(results))
    for title, header, rows in tables(results):
        table = Table(box=None, pad_edge=False)
        for index, name in enumerate(header):
            table.add_column(name, justify="right" if index else "left")
        for row in rows:
            table.add_row(*row)
        console.print(f"\n{title}", style="bold")
        console.print(table)
    for line in failures(results):
        print(line, file=sys.stderr)
