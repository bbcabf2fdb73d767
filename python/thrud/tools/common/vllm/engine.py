"""Runs an offline vLLM engine from the options of `vllm serve`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from thrud._files.reading import first_line
from thrud.integrations.vllm.settings import BACKEND_NAME, DRAFT_VOCAB, DRAFT_VOCAB_SIZE
from thrud.tools.common.vllm.setups import Launch

# They join an engine to others, and change nothing that it computes.
_DEPLOYMENT_OPTIONS = ("data-parallel", "kv-transfer-config", "kv-events-config", "kv-offloading")


def alone(launch: Launch) -> Launch:
    """The same set-up as one engine."""
    for key in [*launch.file_options, *launch.flags]:
        if key.startswith((*_DEPLOYMENT_OPTIONS, "-dp")):
            launch = launch.with_option(key, None)
    return launch


def on_thrud(launch: Launch, cache_dtype: str) -> Launch:
    """The same set-up as one engine, with the model and its drafter on Thrud's backend."""
    launch = alone(launch).on_stock_fp8().with_option("attention-backend", BACKEND_NAME)
    return launch.with_option("kv-cache-dtype", cache_dtype)


def engine_arguments(launch: Launch) -> Any:
    """vLLM's `EngineArgs`, through its own parser. Options for the HTTP server have no effect.

    The set-up's variables are added to this process's environment, where vLLM looks for them.
    """
    launch = launch.fitted_to_board()
    os.environ.update(launch.environment)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm import EngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise ValueError(f"vLLM refuses the options: {message}")

    parser = make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse
    with tempfile.TemporaryDirectory(prefix="thrud-") as scratch:
        options = parser.parse_args(launch.arguments(Path(scratch)))
    options.model = options.model_tag or options.model
    arguments = EngineArgs.from_cli_args(options)
    # A draft vocabulary changes nothing that the tools measure, and may not have been made yet.
    unset = {DRAFT_VOCAB: "", DRAFT_VOCAB_SIZE: ""}
    arguments.additional_config = arguments.additional_config | unset
    return arguments


@contextlib.contextmanager
def running(arguments: Any) -> Iterator[Any]:
    """Yields a `vllm.LLM` for `engine_arguments`, and frees its memory after."""
    from vllm import LLM

    try:
        llm = LLM.from_engine_args(arguments)
    except RuntimeError as error:
        raise ChildProcessError(f"vLLM did not start: {first_line(error)}") from error
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
