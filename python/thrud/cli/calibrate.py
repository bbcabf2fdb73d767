"""`thrud calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from thrud._files.outputs import check_output
from thrud.cli import choices
from thrud.tools.common.locate import check_model_exists
from thrud.tools.common.results import to_json
from thrud.tools.common.texts import read_documents


def calibrate(
    model: choices.Model = None,
    *,
    out: Annotated[Path, typer.Option("--out", "-o", help="The file to write (safetensors).")],
    text: choices.Text = None,
    config: Annotated[
        Path | None,
        typer.Option(help="A YAML file, config folder or preset, to run in vLLM with its drafter."),
    ] = None,
    device: choices.Device = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print what was written as JSON.")
    ] = False,
) -> None:
    """Save a model's calibration, for THRUD_CALIBRATION or thrud.enable(calibration=...).

    Example: thrud calibrate HuggingFaceTB/SmolLM2-135M-Instruct -o smollm2.safetensors
    """
    if (model is None) == (config is None):
        raise ValueError("give either a model or --config")
    if config is not None and device is not None:
        raise ValueError("with --config, vLLM chooses the device; drop --device")
    documents = None if text is None else read_documents(text)
    from thrud._files import calibration_file  # Takes seconds: it imports torch.

    check_output(out, calibration_file.KIND, inputs=[text, config])
    from thrud.tools import calibrate as tool
    from thrud.tools.common.vllm.setups import from_config

    if config is not None:
        tool.with_vllm(from_config(config), out, documents=documents)
    elif model is not None:
        check_model_exists(model)
        tool.with_transformers(model, out, documents=documents, device=device)
    if as_json:
        print(to_json("thrud calibrate", tool.describe(out)))
        return
    print(f"Wrote {out}. To use it, set THRUD_CALIBRATION to that path.")
