"""What a saved run says about where it ran."""

import contextlib
import platform
from datetime import datetime, timezone
from importlib import metadata
from typing import Any

import torch

import thrud
from thrud._core.linear_table import device_name


def describe_machine(device: torch.device) -> dict[str, Any]:
    versions = {
        "thrud": thrud.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    facts: dict[str, Any] = {
        "hardware": device_name(torch.device("cpu")),
        "threads": torch.get_num_threads(),
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts = {
            "hardware": gpu.name,
            "multiprocessors": gpu.multi_processor_count,
            "host": device_name(torch.device("cpu")),
            "built_for": thrud.cuda_architectures(),
        }
        versions["cuda"] = str(torch.version.cuda)
        for package in ("flashinfer-python", "vllm"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
    date = datetime.now(timezone.utc).date().isoformat()
    return {"device": device.type, **facts, "versions": versions, "date": date}
