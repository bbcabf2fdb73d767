"""Starts and stops `vllm serve`."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from thrud.tools.common.vllm.setups import Launch

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_STOP = 30


@contextlib.contextmanager
def serving(launch: Launch) -> Iterator[str]:
    """Yields the server's URL once it answers. It listens on loopback only."""
    with socket.create_server((_LOOPBACK, 0)) as reservation:
        port = reservation.getsockname()[1]
    launch = launch.fitted_to_board().with_option("host", _LOOPBACK).with_option("port", port)
    with tempfile.TemporaryDirectory(prefix="thrud-bench-") as scratch:
        log = Path(scratch, "server.log")
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
        with log.open("wb") as sink:
            process = subprocess.Popen(
                command + launch.arguments(Path(scratch)),
                env=os.environ | launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
        try:
            while not _listening(port):
                if process.poll() is not None:
                    raise ChildProcessError(f"{launch.name} did not start:\n{_cause(log)}")
                time.sleep(0.25)
            yield f"http://{_LOOPBACK}:{port}"
        finally:
            _stop(process)


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_LOOPBACK, port)) == 0


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_STOP)
    # A worker that outlived its server would keep the GPU's memory from the next one.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _cause(log: Path) -> str:
    """The server's errors, which its tracebacks would bury."""
    lines = log.read_text(errors="replace").splitlines()
    errors = (re.search(r"\b\w*(Error|Exception|error): .*", line) for line in lines)
    return "\n".join(dict.fromkeys(error[0] for error in errors if error) or lines[-10:])
