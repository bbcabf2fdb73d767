"""Checks this machine, and becomes `vllm serve`."""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import NoReturn

import yaml

from thrud._files.outputs import replace_file
from thrud.integrations.vllm.mjolnir import GENERAL_PLUGINS
from thrud.tools.common import platforms
from thrud.tools.common.vllm.config import check_local_model
from thrud.tools.serve.planning import Plan


def start(plan: Plan) -> NoReturn:
    """Replaces this process, so signals and the exit status are vLLM's own."""
    check_local_model(plan.model)
    program = _find_vllm()
    if not metadata.entry_points(group=GENERAL_PLUGINS, name="thrud"):
        raise ValueError("vLLM finds plugins among installed packages, so install Thrud with pip")
    if plan.uses_thrud:
        _check_gpu()
    if plan.options_file is not None:
        _write_options(plan, plan.options_file)
    environment = {k: v for k, v in os.environ.items() if k not in plan.unset} | plan.environment
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(program, plan.command, environment)


def _find_vllm() -> str:
    """The one beside this Python comes first, since that one has Thrud."""
    program = shutil.which("vllm", path=sysconfig.get_path("scripts")) or shutil.which("vllm")
    if program is None:
        raise ValueError("vLLM is not installed: run `pip install vllm`, or try --dry-run")
    return program


def _check_gpu() -> None:
    found = platforms.first_gpu()
    if found and found.platform.code is None and os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        capability = found.platform.capability
        remedy = f"reinstall it with THRUD_CUDA_ARCHS={capability}"
        raise ValueError(
            f"this build of Thrud has no code for the {found.device_name} (sm_{capability}): "
            + (remedy if capability >= 80 else "it needs sm_80 or later")
        )


def _write_options(plan: Plan, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Readable by its owner alone, as it may hold an API key. ASCII reads alike in any locale.
        replace_file(path, yaml.safe_dump(plan.options, sort_keys=False).encode(), mode=0o600)
    except OSError as error:
        raise OSError(f"{error}; set XDG_CACHE_HOME to a writable folder") from None
