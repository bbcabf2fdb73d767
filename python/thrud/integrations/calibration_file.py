"""A model's calibration as a file, the same for every engine and tensor-parallel size.

It is safetensors. `layers.N.offset` and `layers.N.gain` are float32 [kv_heads, head_dim] for the
model's decoder layer N, with all its KV heads; `draft.layers.N.*` are a drafter's, from 0. The
metadata has `format`, `version` and `model`. Readers ignore other tensors and metadata.
"""

import hashlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch

import thrud

FORMAT = "thrud.calibration"
VERSION = 1

_REMEDY = "make a new calibration file for this model, or unset THRUD_CALIBRATION"


class CalibrationFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise self._error("there is no such file")
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                self._metadata: dict[str, str] = file.metadata() or {}
                self._check_version()
                self._tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise self._error(f"it is cut short, or not safetensors ({error})") from None

    @property
    def fingerprint(self) -> str:
        """Equal for files that hold the same numbers."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            digest.update(f"{name} {tensor.tolist()}".encode())
        return digest.hexdigest()[:12]

    def expect_model(self, name: str) -> None:
        """Only warns, since one model goes by many names and paths."""
        if (made_for := self._metadata.get("model")) != name:
            warnings.warn(f"{self.path} was made for {made_for}, not {name}", stacklevel=2)

    def layer(self, key: str, *, kv_heads: int, head_dim: int) -> thrud.Calibration:
        parts = []
        for name in (f"{key}.offset", f"{key}.gain"):
            if name not in self._tensors:
                raise self._error(f"{name} is missing")
            shape = list(self._tensors[name].shape)
            if shape != [kv_heads, head_dim]:
                raise self._error(
                    f"{name} has shape {shape}, but the model has {kv_heads} KV heads of {head_dim}"
                )
            parts.append(self._tensors[name])
        try:
            return thrud.Calibration(*parts)
        except ValueError as error:
            raise self._error(f"{key}: {error}") from None

    def _check_version(self) -> None:
        if self._metadata.get("format") != FORMAT:
            raise self._error("it is not a Thrud calibration file")
        if (version := self._metadata.get("version")) != str(VERSION):
            reason = f"it has version {version}, and this release reads version {VERSION}"
            raise ValueError(f"{self.path}: {reason}; upgrade Thrud, or {_REMEDY}")

    def _error(self, reason: str) -> ValueError:
        return ValueError(f"{self.path}: {reason}; {_REMEDY}")


def write(path: Path, layers: Mapping[str, thrud.Calibration], *, model: str) -> None:
    """An interrupted write leaves the old file whole."""
    tensors = {
        f"{key}.{part}": getattr(calibration, part).contiguous().clone()
        for key, calibration in layers.items()
        for part in ("offset", "gain")
    }
    metadata = {"format": FORMAT, "version": str(VERSION), "model": model}
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(safetensors.torch.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
