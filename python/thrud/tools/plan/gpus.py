"""The GPU to plan for, and sizes as people write them."""

import re
from dataclasses import dataclass

GIB = 2**30

# Whole GiB that CUDA reports, which is less than the number on the box. Boards share theirs.
MEMORY = {
    "A10": 22,
    "A30": 23,
    "A40": 44,
    "A100": 79,
    "L4": 22,
    "L40": 44,
    "L40S": 44,
    "H100": 79,
    "H200": 139,
    "B200": 178,
    "B300": 267,
    "RTX3090": 23,
    "RTX4090": 23,
    "RTX5090": 31,
    "RTXPRO6000": 95,
    "Orin": 61,
    "Thor": 122,
    "Spark": 119,
}
_PLATFORMS = {"hopper": "H100", "ada": "RTX4090", "rtx30": "RTX3090", "rtx50": "RTX5090"}
_ALIASES = {name.casefold(): name for name in MEMORY} | _PLATFORMS | {"gb10": "Spark"}
_DEFAULT = "H100"
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


@dataclass(frozen=True)
class Gpu:
    name: str | None
    memory: int
    assumed: bool = False

    @property
    def step_tokens(self) -> int:
        """What `vllm serve` gives it for --max-num-batched-tokens."""
        if self.memory >= 160 * GIB:
            return 16384
        slower = re.search("a100|spark|gb10", self.name or "", re.IGNORECASE)
        return 8192 if self.memory >= 70 * GIB and not slower else 2048


def choose(name: str | None, memory: int | None) -> Gpu:
    """By the arguments, or else this machine's first GPU, or else an H100."""
    if name is not None:
        return Gpu(name, memory) if memory else _named(name)
    if memory is not None:
        return Gpu(None, memory)
    import torch

    if torch.cuda.is_available():
        device = torch.cuda.get_device_properties(0)
        return Gpu(device.name, device.total_memory)
    return Gpu(_DEFAULT, MEMORY[_DEFAULT] * GIB, assumed=True)


def _named(text: str) -> Gpu:
    """Takes "h100" as well as "NVIDIA A100-SXM4-40GB"."""
    words = re.findall(r"[a-z0-9]+", text.casefold()[:100])
    runs = ("".join(words[i : i + n]) for i in range(len(words)) for n in (3, 2, 1))
    name = next((_ALIASES[run] for run in runs if run in _ALIASES), None)
    if name is None:
        raise ValueError(
            f"--gpu is {text!r}, but must be one of {', '.join(MEMORY)}; or add --memory"
        )
    stated = re.search(r"\b(\d{1,4}) ?gb?\b", " ".join(words))
    return Gpu(name, GIB * (min(MEMORY[name], int(stated[1])) if stated else MEMORY[name]))


def parse_bytes(flag: str, text: str) -> int:
    """G, GB and GiB all mean 2^30, as they do for a GPU's memory."""
    size = _parse(text, r"(?:i?b)?")
    if size < 2**20:
        raise ValueError(f"{flag} is {text!r}, but must be a size from 1M, such as 80G")
    return size


def parse_tokens(flag: str, text: str) -> int:
    if (count := _parse(text, "")) < 1:
        raise ValueError(
            f"{flag} is {text!r}, but must be a number of tokens, such as 8192 or 128K"
        )
    return count


def _parse(text: str, suffix: str) -> int:
    """0 for anything else."""
    match = re.fullmatch(
        rf"(\d{{1,15}}(?:\.\d{{1,9}})?) ?([kmgt]?){suffix}", text.strip().casefold()
    )
    return int(float(match[1]) * _UNITS[match[2]]) if match else 0
