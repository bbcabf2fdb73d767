"""`thrud bench linear` and `thrud tune`."""

from pathlib import Path
from typing import Annotated

import typer

from thrud.cli import choices
from thrud.cli.lists import items, list_option, numbers
from thrud.tools.common.linear_shapes import FORMATS, NAMED, parse_shapes
from thrud.tools.common.locate import check_model_exists
from thrud.tools.common.results import Run, check_destination, to_json

_SHAPES = (
    f"N x K, or any of {', '.join(NAMED)}. For a quantised weight add a colon and one of "
    f"{', '.join(FORMATS)}"
)

Rows = Annotated[list[str] | None, list_option("--rows", "1,16,...", "Rows of x.")]
Dtype = Annotated[str, typer.Option(help="bf16 or fp16.")]
Threads = Annotated[int | None, typer.Option(help="On the CPU, for Thrud and PyTorch.")]


def linear(
    shapes: Annotated[
        list[str] | None, list_option("--shapes", "4096x4096,...", f"{_SHAPES}. Or kda.")
    ] = None,
    rows: Rows = None,
    dtype: Dtype = "bf16",
    device: choices.Device = None,
    threads: Threads = None,
    behind: Annotated[
        bool,
        typer.Option(
            "--behind", help="Put a small kernel before each call, and take its time off."
        ),
    ] = False,
    json: choices.GrowingJsonFile = None,
) -> None:
    """Check and time linear layers, beside PyTorch's and a plain read of the weight.

    Example: thrud bench linear --shapes 4096x4096 --rows 1,8
    """
    from thrud.tools.bench.linear import report, session
    from thrud.tools.bench.linear.behind import BehindClock
    from thrud.tools.common.linear_workload import Bench
    from thrud.tools.common.machine import describe_machine

    check_destination(json, report.KIND)
    bench = Bench(device, dtype, threads)
    if behind:
        bench.clock = BehindClock(bench.clock, bench.device)
    measurements = session.run(bench, items(shapes), numbers("--rows", rows))
    machine, done = describe_machine(bench.device), []
    print(f"{machine['hardware']}, {dtype}{behind * ', behind a small kernel'}. {report.HEADER}")
    for measurement in measurements:
        print(report.line(measurement), flush=True)
        done.append(measurement)
        if json:
            Run(report.KIND, machine, done, {"dtype": dtype, "behind": behind}).save(json)
    print("", *report.summary(done), sep="\n")


def tune(
    model: Annotated[
        str | None, typer.Argument(help="A folder or a Hugging Face name. Only its config is read.")
    ] = None,
    shapes: Annotated[
        list[str] | None, list_option("--shapes", "4096x4096,...", f"{_SHAPES}.")
    ] = None,
    tensor_parallel: choices.Gpus = 1,
    rows: Rows = None,
    dtype: Dtype = "bf16",
    device: choices.Device = None,
    threads: Threads = None,
    output: Annotated[
        Path | None, typer.Option(help="The table to add to. By default, one that later runs find.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the timings as JSON.")] = False,
) -> None:
    """Measure the fastest linear kernel for a model's shapes on this device, and save the table.

    Example: thrud tune HuggingFaceTB/SmolLM2-135M-Instruct
    """
    wanted, counts = parse_shapes(items(shapes)), numbers("--rows", rows)
    if model is None and not wanted:
        raise ValueError("give a model, or --shapes such as 4096x4096")
    if model is None and tensor_parallel != 1:
        raise ValueError("--tensor-parallel-size divides a model's shapes, so it needs a model")
    if model is not None:
        check_model_exists(model)
        from thrud.tools.tuning.models import model_shapes

        wanted = list(dict.fromkeys(wanted + model_shapes(model, tensor_parallel)))

    from thrud.tools import tuning
    from thrud.tools.common.linear_workload import Bench

    bench = Bench(device, dtype, threads)
    path = tuning.table_path(bench, output)
    findings = tuning.tune(bench, wanted, path, counts or tuning.ROWS)
    if as_json:
        timings = [
            key._asdict() | {"thrud_us": ours, "torch_us": theirs, "thrud_wins": plan.wins}
            for key, plan, ours, theirs in findings
        ]
        print(to_json("thrud tune report", {"table": str(path), "measurements": timings}))
        return
    for key, plan, ours, theirs in findings:
        case = f"{key.n}x{key.k} {key.format}, M = {key.rows}{', residual' if key.residual else ''}"
        times = f"thrud {ours:9.2f} us, torch {theirs:9.2f} us"
        print(f"{case:<38} {times}: {'thrud' if plan.wins else 'torch'}", flush=True)
    print(f"Saved {path}")
