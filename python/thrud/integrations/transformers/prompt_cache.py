"""A transformers cache as a file, so that a long prompt is read only once.

docs/transformers.md gives the format.
"""

import dataclasses
import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel, StaticCache
from transformers.cache_utils import LinearAttentionLayer

import thrud
from thrud._files.outputs import check_output, safetensors_kind, write_output
from thrud._files.reading import reading, user_path
from thrud.integrations.transformers import hooks
from thrud.integrations.transformers.adoption import adopt
from thrud.integrations.transformers.cache import PagedLayer, Storage
from thrud.integrations.transformers.layout import Layout, host_tensor, pages_for
from thrud.integrations.transformers.static import StaticPagedLayer

FORMAT = "thrud.prompt_cache"
VERSION = 2  # Version 1 had no value gains.

# Fitting again on another machine moves a calibration a little, as bf16's rounding does.
_CALIBRATION_TOLERANCE = 0.02
_WORDS_A_SUM = 2**24  # Bounds a temporary.
_STATES = "conv_states", "recurrent_states"

Tensors = dict[str, Tensor]


def cache_bytes(cache: Cache) -> int:
    """The memory that a cache has allocated: pages, recurrent states, and any stock K and V."""
    total = 0
    for layer in cache.layers:
        held = [getattr(layer, name, None) for name in ("pages", "keys", "values")]
        held += [state for name in _STATES for state in getattr(layer, name, {}).values()]
        total += sum(part.nbytes for part in held if part is not None)
    return total


def save_cache(model: PreTrainedModel, cache: Cache, path: str | os.PathLike[str]) -> None:
    """Saves a cache that `model` filled. It replaces no file but another prompt cache."""
    state, target, kind = _state(model), user_path(path), safetensors_kind(FORMAT)
    check_output(target, kind)
    paged = [layer for layer in cache.layers if isinstance(layer, PagedLayer)]
    formats = {layer.pages.format for layer in paged if layer.pages is not None}
    if formats != {state.recipe.format}:
        held = " and ".join(sorted(formats)) or "none of Thrud's pages"
        raise ValueError(f"the model uses {state.recipe.format}, but this cache holds {held}")
    tensors = {
        f"layers.{index}.{name}": tensor.to("cpu", copy=True).contiguous()
        for index, layer in enumerate(cache.layers)
        for name, tensor in _saved_tensors(layer)
    }
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "kv_format": state.recipe.format,
        "model": model.name_or_path or type(model).__name__,
        "fingerprint": _fingerprint(model),
        "max_cache_len": str(max(layer.get_max_length() for layer in paged)),
    }
    metadata["checksum"] = _checksum(tensors, metadata)
    write_output(target, safetensors.torch.save(tensors, metadata), kind)


def load_cache(model: PreTrainedModel, path: str | os.PathLike[str]) -> Cache:
    """Returns the saved cache, on the model's devices. A static cache is static again.

    Raises a `ValueError` for a damaged file, or one of another model, format or calibration.
    """
    state, source = _state(model), user_path(path)
    with reading(source, remedy="run the prompt again, and save that cache"):
        tensors, metadata = _read(os.fspath(source))
        if metadata["fingerprint"] != _fingerprint(model):
            raise ValueError(
                f"it was made by another model ({metadata['model']}): "
                "the weights, their dtype or the position embedding differ"
            )
        if (format := metadata["kv_format"]) != state.recipe.format:
            raise ValueError(f"it holds {format}, but the model uses {state.recipe.format}")

        config, length = hooks.decoder_of(model).config, int(metadata["max_cache_len"])
        cache = DynamicCache(config=config) if length < 0 else StaticCache(config, length)
        adopt(cache, state.stock_layers)
        storages, devices = hooks.storages(state), hooks.layer_devices(model)
        for index, layer in enumerate(cache.layers):
            prefix = f"layers.{index}."
            own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
            if isinstance(layer, PagedLayer) and index in storages:
                _restore_pages(layer, own, storages[index], devices[index])
            elif "keys" in own:
                _restore_stock(layer, own, devices[index])
            if isinstance(layer, LinearAttentionLayer) and own:
                _restore_states(layer, own, devices[index])
    return cache


def _state(model: PreTrainedModel) -> hooks.Enabled:
    if (state := hooks.in_use(model)) is None:
        raise ValueError("this model does not use Thrud; call thrud.enable on it first")
    return state


def _read(path: str) -> tuple[Tensors, dict[str, str]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("it is not a Thrud prompt cache")
            if (version := metadata.get("version")) not in ("1", str(VERSION)):
                raise ValueError(f"it has version {version}, and this release reads 1 to {VERSION}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short, or not safetensors ({error})") from None
    if metadata.pop("checksum", None) != _checksum(tensors, metadata):
        raise ValueError("it is damaged: its checksum does not match")
    return tensors, metadata


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    crc = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _fingerprint(model: PreTrainedModel) -> str:
    """Of all that shapes K and V. Sums of the weights' bits are exact on any device."""
    config = hooks.decoder_of(model).config
    settings = [getattr(config, name, None) for name in ("rope_parameters", "sliding_window")]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for weight in model.base_model.parameters():  # Without the output head.
        if not weight.is_meta:
            words = weight.detach().flatten()
            words = words.view(torch.int16 if words.element_size() > 1 else torch.uint8)
            total = sum(part.sum() for part in words.split(_WORDS_A_SUM))
            digest.update(f"{list(weight.shape)} {int(total)}".encode())
    return digest.hexdigest()[:32]


def _saved_tensors(layer: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(layer, PagedLayer) and layer.pages is not None:
        real, dropped_pages, pages_per_row = layer.layout
        columns = int(layer.get_seq_length())
        yield "pages", layer.pages.data[: pages_for(columns) * len(real)]
        yield "real", host_tensor([*b"".join(real)]).byte().view(len(real), len(real[0]))
        yield "dropped_pages", host_tensor(dropped_pages)
        yield "sizes", host_tensor([columns, pages_per_row])
        if calibration := layer.pages.calibration:
            yield from (("offset", calibration.offset), ("gain", calibration.gain))
            if calibration.value_gain is not None:
                yield "value_gain", calibration.value_gain
    elif getattr(layer, "keys", None) is not None:
        if layer.is_compileable:
            raise thrud.UnsupportedError("a static cache with stock layers cannot be saved")
        yield from (("keys", layer.keys), ("values", layer.values))
        yield "sizes", host_tensor([layer.get_seq_length()])
    if isinstance(layer, LinearAttentionLayer):
        for index, conv in layer.conv_states.items():
            if conv is not None and layer.has_previous_state[index]:
                yield f"conv_states.{index}", conv[..., -(layer.conv_kernel_size[index] or 0) :]
        for index, recurrent in layer.recurrent_states.items():
            if recurrent is not None:
                yield f"recurrent_states.{index}", recurrent
        if hasattr(layer, "cumulative_length_linear"):
            yield "state_tokens", layer.cumulative_length_linear


def _restore_pages(layer: PagedLayer, own: Tensors, ours: Storage, device: torch.device) -> None:
    calibration = ours.calibration
    if calibration is not None:
        # Value gains are not compared: each is a power of two, which another fit may round away.
        theirs = thrud.Calibration(own["offset"], own["gain"], own.get("value_gain"))
        for a, b in ((theirs.offset, calibration.offset), (theirs.gain, calibration.gain)):
            if a.shape != b.shape or (a - b).norm() > _CALIBRATION_TOLERANCE * b.norm():
                raise ValueError("it was made with another calibration")
        calibration = theirs  # Pages are only readable with exactly their own.
    columns, pages_per_row = own["sizes"].tolist()
    real = tuple(row.tobytes() for row in own["real"].numpy())
    layout = Layout(real, tuple(own["dropped_pages"].tolist()), pages_per_row)
    storage = dataclasses.replace(ours, calibration=calibration)
    layer.allocate(storage, layout, device).data[: len(own["pages"])].copy_(own["pages"])
    if isinstance(layer, StaticPagedLayer):
        layer.cumulative_length.fill_(columns)


def _restore_stock(layer: Any, own: Tensors, device: torch.device) -> None:
    layer.update(own["keys"].to(device), own["values"].to(device))
    if layer.is_sliding:
        layer.cumulative_length = int(own["sizes"][0])


def _restore_states(layer: Any, own: Tensors, device: torch.device) -> None:
    for index in range(layer.number_of_states):
        if (conv := own.get(f"conv_states.{index}")) is not None:
            layer.update_conv_state(conv.to(device), state_idx=index)
        if (recurrent := own.get(f"recurrent_states.{index}")) is not None:
            layer.update_recurrent_state(recurrent.to(device), state_idx=index)
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.copy_(own["state_tokens"])
