"""The `thrud` command. Its modules parse and print, and import torch only once a command runs."""

import sys
from typing import Annotated

import typer

import thrud
from thrud.cli import accuracy, bench, bench_serve, calibrate, draft_vocab, generate, linear

app = typer.Typer(
    help="Paged attention over 6-bit, fp8 and 16-bit KV caches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate.generate)
app.command()(accuracy.accuracy)
app.command()(calibrate.calibrate)
app.command("draft-vocab")(draft_vocab.draft_vocab)
app.command()(linear.tune)
bench.app.command()(linear.linear)
bench.app.command("serve")(bench_serve.serve)
app.add_typer(bench.app, name="bench")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"thrud {thrud.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Runs the command line. What a user can put right is one line of error, and status 1."""
    try:
        app(prog_name="thrud")
    except ModuleNotFoundError as error:
        sys.exit(f"thrud: this command needs {error.name}, which is not installed")
    except (ValueError, OSError, ImportError, MemoryError) as error:
        sys.exit(f"thrud: {error}")
