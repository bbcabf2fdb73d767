"""`thrud bench attention` and `thrud bench report`."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from thrud.cli import choices
from thrud.cli.lists import items, list_option, numbers
from thrud.cli.tables import print_table
from thrud.tools.bench.attention import SUITES, Batch, Heads, Options, Results, chart, run
from thrud.tools.bench.attention.report import failures, heading, tables
from thrud.tools.bench.attention.results import KIND
from thrud.tools.common.results import check_destination


def attention(
    suites: Annotated[
        list[str] | None, list_option("--suite", "grid,...", f"Any of {', '.join(SUITES)}.")
    ] = None,
    heads: Annotated[
        list[str] | None,
        list_option(
            "--heads", "32/8/128,...", "Query heads/KV heads/head dim, then /V's dim if it differs."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Take the heads and windows from this model: a name, folder or config."),
    ] = None,
    tensor_parallel: choices.Gpus = 1,
    q_lens: Annotated[
        list[str] | None, list_option("--q", "1,4,...", "Query tokens of each request.")
    ] = None,
    batches: Annotated[
        list[str] | None,
        list_option("--batch", "8x32K,...", "Such as 8x32K, ragged, or 1x32K:2048+32x8K."),
    ] = None,
    formats: Annotated[
        list[str] | None,
        list_option("--kv", "fp6,...", f"Any of {choices.FORMATS}. By default fp6, fp8, bf16."),
    ] = None,
    page_sizes: Annotated[
        list[str] | None, list_option("--page-size", "128,...", "Of Thrud's cache.")
    ] = None,
    windows: Annotated[list[str] | None, list_option("--window", "N,...", "Sliding.")] = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Call Thrud with batch_invariant=True.")
    ] = False,
    append: Annotated[
        bool, typer.Option("--append", help="Have Thrud also store the step's K and V.")
    ] = False,
    peers: Annotated[bool, typer.Option(help="Time the installed peers too.")] = True,
    device: choices.Device = None,
    threads: Annotated[int | None, typer.Option(help="On the CPU, for Thrud and SDPA.")] = None,
    platform: Annotated[
        str | None,
        typer.Option(
            help=f"portable, avx2, avx512, avx512vbmi, neon or a GPU's tiles: {choices.PLATFORMS}."
        ),
    ] = None,
    json: choices.GrowingJsonFile = None,
) -> None:
    """Check and time attention, beside a plain read of the same bytes and the installed peers.

    Example: thrud bench attention --heads 32/8/128 --batch 1x8K --kv fp6 --json run.json
    """
    options = Options(
        heads=[Heads.parse(item) for item in items(heads)],
        q_lens=numbers("--q", q_lens),
        batches=[Batch.parse(item) for item in items(batches)],
        page_sizes=numbers("--page-size", page_sizes),
        windows=numbers("--window", windows),
        formats=items(formats) or Options.formats,
        batch_invariant=batch_invariant,
        append=append,
        peers=peers,
        device=device,
        threads=threads,
        platform=platform,
    )
    if model is not None:
        options = _for_model(options, model, tensor_parallel)
    elif tensor_parallel != 1:
        raise ValueError("--tensor-parallel-size divides a model's heads, so it needs --model")
    check_destination(json, KIND)

    def progress(results: Results) -> None:
        if json:
            results.save(json)
        if sys.stderr.isatty():
            print(f"{len(results.measurements)} measurements", end="\r", file=sys.stderr)

    results = run(items(suites) or ["grid"], options, progress)
    _print(results)
    if json:
        results.save(json)
    if failures(results):
        raise typer.Exit(1)


def _for_model(options: Options, model: str, gpus: int) -> Options:
    if options.heads or options.windows:
        raise ValueError("--model gives the heads and windows, so drop --heads and --window")
    from thrud.tools.bench.attention.model import model_layers

    layers, obstacles = model_layers(model, options.formats, gpus)
    for obstacle in obstacles:
        print(f"thrud: some layers are left out: Thrud cannot serve {obstacle}", file=sys.stderr)
    return dataclasses.replace(options, layers=layers)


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
    print(heading(results))
    for title, header, rows in tables(results):
        print(f"\n{title}")
        print_table(header, rows)
    for line in failures(results):
        print(line, file=sys.stderr)
