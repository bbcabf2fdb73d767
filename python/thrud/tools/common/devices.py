"""Where a tool runs, from its --device and --threads."""

import torch

import thrud

_MOST_THREADS = 1024


def choose_device(name: str | None, *, insist_on_gpu: bool = False) -> torch.device:
    """By default the GPU. If this build cannot use it, that warns, or is an error if we insist."""
    if not name:
        gpu = torch.cuda.is_available() and (insist_on_gpu or thrud.cuda_architectures())
        name = "cuda" if gpu else "cpu"
    try:
        device = torch.device(name.lower())
    except RuntimeError:
        raise ValueError(f"device {name!r} is not cpu, cuda or cuda:N") from None
    return thrud.check_device(device)


def set_threads(count: int) -> None:
    if not 1 <= count <= _MOST_THREADS:
        raise ValueError(f"threads must be 1 to {_MOST_THREADS}, not {count}")
    torch.set_num_threads(count)
