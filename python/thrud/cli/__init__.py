"""The `thrud` command. Its modules parse and print, and import torch only once a command runs."""

import importlib
import sys
from collections.abc import Container
from typing import Annotated

import typer

import thrud
from thrud.cli.errors import in_one_line

# Each command's module in this package, whose function has the command's name, and its summary.
# A module's `Command`, if it has one, parses its words.
_COMMANDS = {
    "plan": ("plan", "Say whether a model is served, and what it would gain."),
    "serve": ("serve", "Start vLLM with Thrud on."),
    "generate": ("generate", "Answer a prompt with a transformers model."),
    "platform": ("platform", "List the known GPUs, and show which one is here."),
    "verify": ("verify", "Check every format and feature on this machine."),
    "accuracy": ("accuracy", "Show what each cache format costs a model."),
    "calibrate": ("calibrate", "Save a model's calibration."),
    "draft-vocab": ("draft_vocab", "Rank a model's tokens for its drafter."),
    "tune": ("linear", "Find the fastest linear kernels for this device."),
}
_BENCHMARKS = {
    "attention": ("bench", "Time attention, beside a plain read and the peers."),
    "linear": ("linear", "Time linear layers, beside PyTorch's."),
    "engine": ("bench_engine", "Time whole vLLM engines on random weights."),
    "serve": ("bench_serve", "Compare vLLM set-ups end to end."),
    "transformers": ("bench_transformers", "Time compiled decoding in transformers."),
    "boards": ("bench_boards", "Estimate speed on Jetsons and other GPUs, on an H100."),
    "report": ("bench", "Print saved attention results again."),
    "plot": ("bench_runs", "Draw a saved run."),
    "compare": ("bench_runs", "Compare two saved runs."),
}


def build_app(wanted: Container[str] | None = None) -> typer.Typer:
    """Imports only the `wanted` commands, or else all. Importing all takes a third of a second."""
    app = _group(
        "Paged attention over 6-bit, fp8 and 16-bit KV caches.", "verify", _COMMANDS, wanted
    )
    app.callback()(_options)
    benchmarks = wanted if wanted is None or "bench" in wanted else ()
    bench = _group("Measure Thrud on this machine.", "bench attention", _BENCHMARKS, benchmarks)
    app.add_typer(bench, name="bench")
    return app


def _group(
    summary: str, example: str, commands: dict[str, tuple[str, str]], wanted: Container[str] | None
) -> typer.Typer:
    group = typer.Typer(
        help=f"{summary}\n\nExample: thrud {example}",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, (module, short_help) in commands.items():
        function, parser = _only_listed, None
        if wanted is None or name in wanted:
            names = vars(importlib.import_module(f"thrud.cli.{module}"))
            function, parser = names[name.replace("-", "_")], names.get("Command")
        group.command(name, short_help=short_help, cls=parser)(function)
    return group


def _only_listed() -> None:
    raise AssertionError("a command ran without being named")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"thrud {thrud.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Runs the command line. What a user can put right is one line of error, and status 1."""
    with in_one_line():
        build_app(sys.argv[1:])(prog_name="thrud")
