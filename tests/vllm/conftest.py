"""Real vLLM, on the GPU if there is one and otherwise on its CPU platform.

vLLM patches torch and transformers as it starts, so it never runs in pytest's own process.
"""

import contextlib
import importlib.metadata
import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
from pathlib import Path
from unittest import mock

import child
import engines
import pytest

HERE = Path(__file__).parent
SECONDS_TO_FINISH = 600

try:
    importlib.metadata.version("vllm")
except importlib.metadata.PackageNotFoundError:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def vllm_environment(tmp_path_factory):
    """Keeps vLLM on this machine, and shows it the plugins."""
    site = tmp_path_factory.mktemp("site")
    on_cpu = not engines.ON_GPU
    plugins = {"stand_ins": "stand_in_operators:register"} if on_cpu else {}
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="thrud"):
        plugins["thrud"] = "thrud.integrations.vllm:register"  # Run from the source tree.
    record = site / "thrud_test_plugins-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: thrud-test-plugins\nVersion: 0\n")
    lines = [f"{name} = {target}" for name, target in plugins.items()]
    (record / "entry_points.txt").write_text("\n".join(["[vllm.general_plugins]", *lines]))

    paths = [str(HERE), str(site), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONDONTWRITEBYTECODE": "",  # Compiling vLLM afresh would double every start.
        "PYTHONUNBUFFERED": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if on_cpu:
        environment |= {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            # In place of triton-cpu, which vLLM's own CPU build has.
            "TRITON_INTERPRET": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
    return environment


@pytest.fixture(scope="session")
def forks(vllm_environment):
    """On the CPU, children are forked with vLLM imported, which takes most of a start."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["keep_bytecode", *([] if engines.ON_GPU else ["preload_vllm"])])
    with mock.patch.dict(os.environ, vllm_environment):
        multiprocessing.forkserver.ensure_running()
    return context


@pytest.fixture(scope="session")
def in_vllm(forks, tmp_path_factory):
    """Calls a function in a fresh child. Its output is printed, and kept as `in_vllm.log`."""

    def call(function, *args, env=None, **kwargs):
        log = tmp_path_factory.mktemp("vllm") / "log"
        receiver, sender = forks.Pipe(duplex=False)
        job = function, args, kwargs
        process = forks.Process(target=child.run, args=(job, env or {}, log, sender))
        process.start()
        sender.close()
        try:
            assert receiver.poll(SECONDS_TO_FINISH), "vLLM did not finish"
            result, error = receiver.recv()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            call.log = log.read_text(errors="replace")
            print(call.log)
        if error:
            raise child.Stopped(error)
        return result

    return call


@pytest.fixture(scope="session")
def vllm_serve(vllm_environment):
    """Runs `vllm serve` on fp6, as a context manager that gives its URL."""
    from thrud.tools.bench.serve.server import serving
    from thrud.tools.common.vllm.setups import parse

    @contextlib.contextmanager
    def serve(model, **options):
        flags = ["--attention-backend", "THRUD", "--kv-cache-dtype", "fp6_e2m3"]
        for name, value in (engines.SMALL_ENGINE | options).items():
            text = value if isinstance(value, str) else json.dumps(value)
            flags += [f"--{name}"] if value is True else [f"--{name}", text]
        with (
            mock.patch.dict(os.environ, vllm_environment | {"no_proxy": "*"}),
            serving(parse(model, flags)) as url,
        ):
            yield url

    return serve


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    import tiny_models

    return tiny_models.qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def fp6_run(in_vllm, qwen3, tmp_path_factory):
    """One plain fp6 start that several tests look at: its run, log and saved calibration."""
    file = tmp_path_factory.mktemp("calibration") / "qwen3.safetensors"
    run = in_vllm(engines.generate, qwen3, save_to=file, **engines.FP6)
    return run, in_vllm.log, file
