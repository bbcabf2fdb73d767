"""The child's side of `in_vllm`."""

import os
import sys
import traceback


class Stopped(Exception):
    """Carries the last line of the child's exception."""


def run(job, environment, log, sender):
    os.setpgid(0, 0)  # So that the parent can end vLLM's own children too.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | environment
    sys.path += os.environ["PYTHONPATH"].split(os.pathsep)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function, args, kwargs = job
    try:
        sender.send((function(*args, **kwargs), None))
    except BaseException as error:
        traceback.print_exc()
        sender.send((None, f"{type(error).__name__}: {error}"))
