"""Reads `mjolnir.kv_scales/1` and `/2` as a calibration.

Such a file holds the largest magnitude of K and V, for each head or each channel. K's become the
gains. There are no offsets, and V's are not needed, since every stored row has its own scale.
"""

import hashlib
import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import thrud
from thrud._files.identity import Identity
from thrud._files.reading import BadFileError, checked, read_json, reading

FORMATS = ("mjolnir.kv_scales/1", "mjolnir.kv_scales/2")
MAX_BYTES = 2**27

_REMEDY = 'run "thrud calibrate" for this model, or name no calibration file'
_DRAFTER = re.compile(r"(?<![^.])(mtp|draft\w*)\.")
# Keys are divided by the gains, so a channel that was silent in Mjolnir's sample needs a floor.
_LEAST_SHARE_OF_MEDIAN = 1 / 16


@dataclass
class _Content:
    amax: dict[str, Any]  # A layer is checked only if it is used.
    model: str | None = None


class KvScales:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, remedy=_REMEDY):
            document = read_json(path, limit=MAX_BYTES)
            tag = document.get("format") if isinstance(document, dict) else None
            if str(tag).strip().casefold() not in FORMATS:
                raise ValueError(f"its format is {tag!r}, and Thrud reads {' and '.join(FORMATS)}")
            content = checked(_Content, document)
        self._model, self._layers = content.model, content.amax

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self._layers, sort_keys=True).encode()).hexdigest()[:12]

    def expect_model(self, model: Identity, drafter: Identity | None = None) -> None:
        """Only warns: the file knows nothing of its model but the name."""
        if self._model != model.name:
            warnings.warn(f"{self.path} was made for {self._model}, not {model.name}", stacklevel=2)
        warnings.warn(
            f"{self.path} holds Mjolnir's scales. Calibrating afresh is more accurate: {_REMEDY}",
            stacklevel=2,
        )

    def layer(
        self,
        key: str,
        *,
        kv_heads: int,
        head_dim: int,
        v_head_dim: int | None = None,
        engine_name: str | None = None,
    ) -> thrud.Calibration:
        """It has no value gain, whatever `v_head_dim` is."""
        name = self._find(key, engine_name)
        try:
            amax = torch.tensor(self._layers[name]["k"], dtype=torch.float32, device="cpu")
        except (KeyError, TypeError, ValueError, OverflowError, RuntimeError):
            raise self._error(f'{name} has no "k" that is a list, or table, of numbers') from None
        heads_fit = amax.ndim in (1, 2) and len(amax) in (1, kv_heads)
        if not heads_fit or amax.shape[1:] not in ((), (head_dim,)):
            raise self._error(
                f"{name} has shape {list(amax.shape)}, but the model has {kv_heads} KV heads of "
                f"{head_dim}"
            )
        # A copy, since PyTorch's median reads past the end of an expanded tensor.
        amax = amax.view(len(amax), -1).expand(kv_heads, head_dim).contiguous()
        median = amax.median(dim=1, keepdim=True).values
        gain = (amax / median).clamp(min=_LEAST_SHARE_OF_MEDIAN)
        if (amax < 0).any() or not gain.isfinite().all():
            raise self._error(f"{name} holds NaN, infinity or magnitudes that are not positive")
        with reading(self.path, remedy=_REMEDY):
            return thrud.Calibration(torch.zeros_like(gain), gain)

    def _find(self, key: str, engine_name: str | None) -> str:
        """Names are vLLM's, whose prefixes vary by release. The layer's number does not."""
        if engine_name in self._layers:
            return engine_name
        wanted = engine_name or key
        names = [name for name in self._layers if _place(name) == _place(wanted)]
        # vLLM may number a drafter's layers from 0, and those must not take the target's scales.
        if key.startswith("draft.") and _place(wanted)[1] == _place(key)[1]:
            names = list(filter(_DRAFTER.search, names))
        if len(names) > 1:
            raise self._error(f"{wanted} could be any of {', '.join(names)}")
        if not names:
            raise self._error(f"{wanted} is missing")
        return names[0]

    def _error(self, reason: str) -> BadFileError:
        return BadFileError.at(self.path, reason, _REMEDY)


def _place(name: str) -> tuple[bool, list[str]]:
    return bool(_DRAFTER.search(name)), [part for part in name.split(".") if part.isdigit()]
