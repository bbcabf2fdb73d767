"""Gives each engine a process of its own, and the GPU in turn."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from thrud._files.reading import with_type
from thrud.integrations.vllm.settings import WEIGHT_OPTIONS
from thrud.tools.bench.engine.plan import Plan
from thrud.tools.bench.engine.results import Results


def run(plan: Plan) -> Iterator[Results]:
    """Yields the results so far after each engine. One that fails does not stop the others."""
    results, context = Results(plan), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        children = {}
        for engine in plan.engines:  # All import vLLM at once, which takes a while.
            ours, theirs = context.Pipe()
            process = context.Process(target=_child, args=(plan, engine, theirs))
            process.start()
            theirs.close()
            stack.callback(process.kill)
            children[engine] = process, ours
        for engine, (process, pipe) in children.items():
            try:
                pipe.send("start")
                while not isinstance(message := pipe.recv(), str | None):
                    results.add(message)
            except (EOFError, ConnectionError):
                message = "its process ended early"
            process.join()
            if message is not None:
                results.failures[engine] = message
            yield results


def _child(plan: Plan, engine: str, pipe: Connection) -> None:
    """Sends its results, and then None or the reason why it failed."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to the standard output.
    # The engine's name alone decides what Thrud does in it.
    for option in WEIGHT_OPTIONS:
        os.environ.pop(option.upper(), None)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    failure = None
    try:
        from thrud.tools.bench.engine.steps import measure

        pipe.recv()
        with tempfile.TemporaryDirectory(prefix="thrud-") as folder:
            for result in measure(plan, engine, Path(folder)):
                pipe.send(result)
    except Exception as error:
        traceback.print_exc()
        failure = with_type(error)
    pipe.send(failure)
    os._exit(0)  # vLLM's own shutdown takes seconds, and there is nothing to save.
