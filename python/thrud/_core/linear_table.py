"""The choice of kernel for a linear layer: measured tables, and a heuristic for all else."""

import bisect
import functools
import json
import os
import platform
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from thrud._core.native import WEIGHT_FORMATS

KIND = "thrud tune"
VERSION = 1
VARIABLE = "THRUD_LINEAR_TABLE"
SHIPPED = Path(__file__).parent / "linear_tables"

TILES, TORCH = "tiles", "torch"
PLAIN_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
SETTINGS = ("blocks", "tile_rows", "tile_depth", "stages")

_MAX_FILE_BYTES = 16 << 20
_MOST_ROWS_THAT_WIN = 16


class LinearPlan(NamedTuple):
    """What runs a linear layer of one shape."""

    kernel: str
    settings: tuple[int, ...] = (0,) * len(SETTINGS)
    measured: bool = False  # From a table, not from the heuristic.
    needs_constant: bool = False  # It wins only if the weight is marked constant.

    @property
    def wins(self) -> bool:
        """Whether Thrud's own kernel runs, rather than PyTorch's."""
        return self.kernel != TORCH


class Key(NamedTuple):
    format: str
    n: int
    k: int
    residual: bool
    rows: int  # An entry serves every count above the entry before it.


Entries = dict[Key, LinearPlan]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    match = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1].strip() if match else platform.machine()


def file_name(device: torch.device) -> str:
    return "-".join(re.findall("[a-z0-9]+", device_name(device).lower())) + ".json"


def users_path(device: torch.device) -> Path:
    """Where `thrud tune` saves, and where later runs look."""
    if named := os.environ.get(VARIABLE):
        return Path(os.path.expanduser(named))  # noqa: PTH111 (Path raises for an unknown user)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "thrud", "linear", file_name(device))


def read(path: Path, device: torch.device) -> Entries:
    """Refuses, by name, a file that is damaged or was measured on another device."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MiB")
        document = json.loads(content)
        if not isinstance(document, dict) or document.get("kind") != KIND:
            raise ValueError(f"it was not saved by `{KIND}`")
        if (version := document["version"]) != VERSION:
            raise ValueError(f"it has version {version!r:.40}, and this release reads {VERSION}")
        if (theirs := document["device"]) != (ours := device_name(device)):
            raise ValueError(f"it was measured on {theirs!r:.80}, and this is {ours!r}")
        if not isinstance(document["entries"], list):
            raise ValueError("its entries are not a list")
        entries = dict(map(_parse, document["entries"]))
        _warn_of_unknown_names(path, entries)
        return entries
    except KeyError as error:
        reason = f"{error} is missing"
    except (OSError, ValueError, RecursionError) as error:
        reason = str(error)
    raise ValueError(f"cannot use the linear table {path}: {reason}")


def _warn_of_unknown_names(path: Path, entries: Entries) -> None:
    """They may be a later release's, so the rest of the table still serves."""
    kernels = {plan.kernel for plan in entries.values()} - {TILES, TORCH}
    formats = {key.format for key in entries} - {*PLAIN_FORMATS.values(), *WEIGHT_FORMATS}
    if unknown := sorted(kernels | formats):
        message = f"{path}: entries with the unknown kernel or format {unknown[0]!r:.40} are unused"
        warnings.warn(message, stacklevel=2)


def _parse(entry: Any) -> tuple[Key, LinearPlan]:
    if not isinstance(entry, dict):
        raise ValueError(f"an entry is {entry!r:.40}, not an object")

    def field(name: str, kind: type, default: object = None) -> Any:
        value = entry[name] if default is None else entry.get(name, default)
        if type(value) is not kind or (type(value) is int and not 0 <= value < 2**31):
            raise ValueError(f"an entry's {name} is {value!r:.40}")
        return value.strip().lower() if isinstance(value, str) else value

    shape = field("n", int), field("k", int), field("residual", bool, False), field("rows", int)
    settings = tuple(field(name, int, 0) for name in SETTINGS)
    plan = LinearPlan(field("kernel", str), settings, True, field("needs_constant", bool, False))
    return Key(field("format", str), *shape), plan


def serialize(entries: Entries, device: torch.device) -> bytes:
    """One entry a line."""

    def line(key: Key, plan: LinearPlan) -> str:
        settings = {
            name: value for name, value in zip(SETTINGS, plan.settings, strict=True) if value
        }
        condition = {"needs_constant": True} if plan.needs_constant else {}
        return json.dumps(key._asdict() | {"kernel": plan.kernel} | settings | condition)

    head = json.dumps({"kind": KIND, "version": VERSION, "device": device_name(device)})
    lines = ",\n".join(line(*item) for item in sorted(entries.items()))
    return f'{head[:-1]}, "entries": [\n{lines}\n]}}\n'.encode()


def _paths(device: torch.device) -> Iterable[Path]:
    if (shipped := SHIPPED / file_name(device)).is_file():
        yield shipped
    # The variable is for the GPU of a machine that has one.
    named = bool(os.environ.get(VARIABLE))
    if named and device.type == "cpu" and torch.cuda.is_available():
        return
    if named or os.path.exists(users_path(device)):  # noqa: PTH110 (a closed folder is no error)
        yield users_path(device)


@functools.cache
def _table(device: torch.device) -> tuple[list[Key], Entries]:
    entries: Entries = {}
    for path in _paths(device):
        entries |= read(path, device)
    return sorted(entries), entries


def _measured(device: torch.device, key: Key) -> LinearPlan | None:
    keys, entries = _table(device)
    index = bisect.bisect_left(keys, key)
    return entries[keys[index]] if index < len(keys) and keys[index][:-1] == key[:-1] else None


def _torch_is_slow(device: torch.device, format: str) -> bool:
    """With AVX2 alone, PyTorch's 16-bit product is several times slower for any number of rows."""
    on_avx2 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return on_avx2 and format != "fp32"


@functools.lru_cache(maxsize=1 << 14)
def choose(
    device: torch.device, format: str, n: int, k: int, residual: bool, rows: int, constant: bool
) -> LinearPlan:
    plain = format in PLAIN_FORMATS.values()
    key = Key(format, n, k, residual, rows)
    nearest = [key, key._replace(residual=False)]
    if format == "fp16" and device.type == "cuda":  # A GPU runs both types at one speed.
        nearest += [each._replace(format="bf16") for each in nearest]
    for each in nearest:
        if (plan := _measured(device, each)) is not None:
            if plan.kernel == TILES and plan.needs_constant and plain and not constant:
                return LinearPlan(TORCH, measured=True)
            if plan.kernel == TILES or (plan.kernel == TORCH and plain):
                return plan
            break
    wins = not plain or rows <= _MOST_ROWS_THAT_WIN or _torch_is_slow(device, format)
    return LinearPlan(TILES if wins else TORCH)


def forget() -> None:
    """Makes the next call read the tables again."""
    _table.cache_clear()
    choose.cache_clear()
