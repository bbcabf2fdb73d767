"""A model's calibration as a file, the same for every engine and tensor-parallel size.

It is safetensors. `layers.N.offset` and `layers.N.gain` are float32 [kv_heads, head_dim] for the
model's decoder layer N, with all its KV heads; `draft.layers.N.*` are a drafter's, from 0.
`layers.N.value_gain`, [kv_heads, v_head_dim], is there unless it is all 1. Each layer has its own
shape. The metadata has `format`, `version`, `model` and `layers`. `weights.*` and `draft.weights.*`
are the sketches that `identity` describes. Readers ignore other tensors and metadata.

Version 1 had no value gains.
"""

import hashlib
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

import thrud
from thrud._files.identity import Identity, compare
from thrud._files.mjolnir.kv_scales import KvScales
from thrud._files.outputs import safetensors_kind, write_output
from thrud._files.reading import BadFileError, reading, user_path

FORMAT = "thrud.calibration"
VERSION = 2
KIND = safetensors_kind(FORMAT)
VARIABLE = "THRUD_CALIBRATION"

_REMEDY = 'make a new file for this model with "thrud calibrate", or name no calibration file'
_WEIGHTS, _DRAFT_WEIGHTS = "weights.", "draft.weights."


class CalibrationFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, remedy=_REMEDY):
            try:
                with safetensors.safe_open(path, framework="pt") as file:
                    self._metadata: dict[str, str] = file.metadata() or {}
                    self._check_version()
                    self._tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            except safetensors.SafetensorError as error:
                raise ValueError(f"it is cut short, or not safetensors ({error})") from None

    @property
    def layer_keys(self) -> list[str]:
        return [name.removesuffix(".gain") for name in self._tensors if name.endswith(".gain")]

    @property
    def fingerprint(self) -> str:
        """Equal for files that hold the same numbers."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            if not name.startswith((_WEIGHTS, _DRAFT_WEIGHTS)):
                digest.update(f"{name} {tensor.tolist()}".encode())
        return digest.hexdigest()[:12]

    def expect_model(self, model: Identity, drafter: Identity | None = None) -> None:
        """Refuses other weights. Another name only warns, since a model goes by many names."""
        if (layers := self._metadata.get("layers", str(model.layers))) != str(model.layers):
            raise self._error(f"it was made for {layers} layers, but the model has {model.layers}")
        self._check_weights(model, _WEIGHTS, "the model's")
        if drafter is not None:
            self._check_weights(drafter, _DRAFT_WEIGHTS, "the drafter's")
        if (made_for := self._metadata.get("model")) != model.name:
            warnings.warn(f"{self.path} was made for {made_for}, not {model.name}", stacklevel=2)

    def layer(
        self,
        key: str,
        *,
        kv_heads: int,
        head_dim: int,
        v_head_dim: int | None = None,
        engine_name: str | None = None,
    ) -> thrud.Calibration:
        """`engine_name` is vLLM's name for the layer, which only Mjolnir's files go by."""
        widths = {f"{key}.offset": head_dim, f"{key}.gain": head_dim}
        if self._value_gain(key) is not None:
            widths[f"{key}.value_gain"] = v_head_dim or head_dim
        parts = []
        for name, width in widths.items():
            if name not in self._tensors:
                raise self._error(f"{name} is missing")
            shape = list(self._tensors[name].shape)
            if shape != [kv_heads, width]:
                raise self._error(
                    f"{name} has shape {shape}, but the model has {kv_heads} KV heads of {width}"
                )
            parts.append(self._tensors[name])
        try:
            return thrud.Calibration(*parts)
        except (TypeError, ValueError) as error:
            raise self._error(f"{key}: {error}") from None

    def layers(self, prefix: str) -> dict[int, thrud.Calibration]:
        """All whose keys are `prefix` and a number, with no model to check them against."""
        found = {}
        for name, tensor in self._tensors.items():
            if match := re.fullmatch(rf"({re.escape(prefix)}(\d{{1,6}}))\.(offset|gain)", name):
                if tensor.ndim != 2:
                    raise self._error(f"{name} does not have the two axes [kv_heads, head_dim]")
                heads, dim = tensor.shape
                values = self._value_gain(match[1])
                v_dim = values.shape[-1] if values is not None and values.ndim else None
                layer = self.layer(match[1], kv_heads=heads, head_dim=dim, v_head_dim=v_dim)
                found[int(match[2])] = layer
        if not found:
            raise self._error(f"it has no {prefix}* tensors")
        return dict(sorted(found.items()))

    def _value_gain(self, key: str) -> Tensor | None:
        return None if self._metadata["version"] == "1" else self._tensors.get(f"{key}.value_gain")

    def _check_weights(self, model: Identity, prefix: str, whose: str) -> None:
        recorded = {name: sums for name, sums in self._tensors.items() if name.startswith(prefix)}
        with reading(self.path, remedy=_REMEDY):
            same = compare(recorded, model.sketches)
        for name in same:
            if not same[name]:
                layer, _, weight = name.partition(".")
                raise self._error(
                    f"it was made for other weights: {weight} differs in {whose} layer {layer}"
                )
        if not same:
            message = f"{self.path} could not be checked against the weights of {model.name}"
            warnings.warn(message, stacklevel=3)

    def _check_version(self) -> None:
        if self._metadata.get("format") != FORMAT:
            raise self._error("it is not a Thrud calibration file")
        if (version := self._metadata.get("version")) not in ("1", str(VERSION)):
            reason = f"it has version {version}, and this release reads versions 1 and {VERSION}"
            raise BadFileError.at(self.path, reason, f"upgrade Thrud, or {_REMEDY}")

    def _error(self, reason: str) -> BadFileError:
        return BadFileError.at(self.path, reason, _REMEDY)


Source = CalibrationFile | KvScales


def open_file(path: str | os.PathLike[str]) -> Source:
    """Opens Thrud's file or Mjolnir's, told apart by content."""
    path = user_path(path)
    with reading(path, remedy=_REMEDY), path.open("rb") as file:
        start = file.read(1024)
    # Safetensors begins with a 64-bit length. JSON may begin with a byte order mark.
    if any(start[4:8]) and start.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):
        return KvScales(path)
    return CalibrationFile(path)


def load_calibration(
    path: str | os.PathLike[str], *, drafter: bool = False
) -> dict[int, thrud.Calibration]:
    """Reads a file from `thrud calibrate`: each attention layer's calibration, by its index.

    With `drafter`, those of the file's drafter. A damaged file is a `ValueError`.
    """
    return CalibrationFile(user_path(path)).layers("draft.layers." if drafter else "layers.")


def write(
    path: Path,
    layers: Mapping[str, thrud.Calibration],
    *,
    model: Identity,
    drafter: Identity | None = None,
) -> None:
    """An interrupted write leaves the old file whole."""
    tensors: dict[str, Tensor] = {
        f"{key}.{part}": tensor.contiguous().clone()
        for key, calibration in layers.items()
        for part in ("offset", "gain", "value_gain")
        if (tensor := getattr(calibration, part)) is not None
    }
    for prefix, sketches in (
        (_WEIGHTS, model.sketches),
        (_DRAFT_WEIGHTS, drafter.sketches if drafter else {}),
    ):
        tensors |= {prefix + name: sums.clone() for name, sums in sketches.items()}
    metadata = {"format": FORMAT, "version": str(VERSION)}
    metadata |= {"model": model.name, "layers": str(model.layers)}
    write_output(path, safetensors.torch.save(tensors, metadata), KIND)
