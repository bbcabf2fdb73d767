"""Gives each packed layer of a worker its calibration, from the sample or from a file."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import try_to_load_from_cache
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

import thrud
from thrud._files import calibration_file
from thrud._files.identity import Identity, checkpoint_weights, sketch
from thrud.integrations.common.recorder import Recorder
from thrud.integrations.vllm.configuration import FILE_REMEDY
from thrud.integrations.vllm.layer import LayerCache
from thrud.integrations.vllm.settings import cache_format, packed_dtype

logger = init_logger("vllm.thrud")


class Share(NamedTuple):
    """The part of a calibration file that belongs to one layer on this rank."""

    cache: LayerCache
    key: str
    total_heads: int
    heads: slice


def fit(worker: Any, caches: Sequence[LayerCache]) -> str:
    """Calibrates on the sample, and says how. A rank without packed layers must call it too.

    It overwrites pages, so none may be in use.
    """
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from thrud.integrations.vllm.sample_run import SampleRun

    if not isinstance(worker.model_runner, GPUModelRunner):
        runner = type(worker.model_runner).__name__
        raise thrud.UnsupportedError(f"Thrud cannot calibrate on vLLM's {runner}. {FILE_REMEDY}")
    started = time.monotonic()
    run = SampleRun(worker)
    recorders = {}
    for cache in caches:
        layer = cache.layer
        plain = thrud.PagedCache(
            run.batch,
            run.span,
            layer.num_kv_heads,
            layer.head_size,
            v_head_dim=layer.head_size_v,
            format=cache_format("auto", layer.dtype) or "bf16",
            device=worker.device,
        )
        cache.recorder = recorders[cache] = Recorder(plain)
    for placement in run.steps():
        for cache, recorder in recorders.items():
            layer = cache.layer
            recorder.begin_step(placement, run.page_size(layer.layer_name), layer.kv_cache.shape[2])
    for cache, recorder in recorders.items():
        try:
            cache.calibration, cache.recorder = recorder.fit(), None
        except ValueError as error:
            name = cache.layer.layer_name
            raise ValueError(f"Thrud could not calibrate {name}: {error}. {FILE_REMEDY}") from None
    return f"on {run.tokens} tokens in {time.monotonic() - started:.1f} s"


def put_in_place(config: VllmConfig, caches: Sequence[LayerCache]) -> None:
    """Gives new calibrations to caches that have been used, and that graphs may have captured."""
    for cache in caches:
        view, fitted = cache.view(cache.layer.kv_cache), cache.calibration
        if fitted is not None and fitted.value_gain is not None and not view.has_value_gain:
            if config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
                view.enable_value_gain()
            else:
                cache.calibration = thrud.Calibration(fitted.offset, fitted.gain)
                logger.warning_once(
                    "The new weights have outliers in their values, but the CUDA graphs were "
                    "captured without a value gain, so the cache is less accurate than it could "
                    "be. Restart on these weights, or use --enforce-eager."
                )
        view.set_calibration(cache.calibration)


def load(config: VllmConfig, caches: Sequence[LayerCache], file: calibration_file.Source) -> None:
    for cache, key, total_heads, heads in shares_of(config, caches):
        layer = cache.layer
        dims = {"head_dim": layer.head_size, "v_head_dim": layer.head_size_v}
        whole = file.layer(key, kv_heads=total_heads, engine_name=layer.layer_name, **dims)
        cache.calibration = whole.share(heads)
    file.expect_model(*_identities(config, drafter=any(c.layer.is_draft_layer for c in caches)))


def export(config: VllmConfig, caches: Sequence[LayerCache]) -> list[list[Any]]:
    """This rank's heads for `save`, as plain lists, which vLLM can send between processes."""
    return [
        [key, heads.start, *_as_lists(cache.calibration)]
        for cache, key, _, heads in shares_of(config, caches)
        if cache.calibration is not None
    ]


def _as_lists(calibration: thrud.Calibration) -> list[Any]:
    parts = calibration.offset, calibration.gain, calibration.value_gain
    return [part.tolist() for part in parts if part is not None]


def save(llm: Any, path: str | os.PathLike[str]) -> None:
    config = llm.llm_engine.vllm_config
    if packed_dtype(config) is None:
        raise ValueError('only a packed cache has a calibration; pass kv_cache_dtype="fp6_e2m3"')
    shares: dict[str, dict[int, thrud.Calibration]] = defaultdict(dict)
    for rank in llm.collective_rpc("thrud_export_calibration"):
        for key, first_head, *parts in rank:  # Several ranks may hold the same heads.
            shares[key].setdefault(first_head, thrud.Calibration(*map(torch.tensor, parts)))
    layers = {
        key: thrud.Calibration.join([own[head] for head in sorted(own)])
        for key, own in shares.items()
    }
    model, drafter = _identities(config, drafter=any(key.startswith("draft.") for key in layers))
    calibration_file.write(Path(path), layers, model=model, drafter=drafter)


def _identities(config: VllmConfig, *, drafter: bool) -> tuple[Identity, Identity | None]:
    def identify(model: Any) -> Identity:
        folder = _checkpoint_folder(model, config.load_config.download_dir)
        sketches = sketch(checkpoint_weights(folder)) if folder else {}
        return Identity(model.model, model.get_total_num_hidden_layers(), sketches)

    draft = identify(config.speculative_config.draft_model_config) if drafter else None
    return identify(config.model_config), draft


def _checkpoint_folder(model: Any, download_dir: str | None) -> Path | None:
    """Where vLLM found the weights, if that is on this machine."""
    if Path(model.model).is_dir():
        return Path(model.model)
    for name in ("model.safetensors", "model.safetensors.index.json"):
        with contextlib.suppress(ValueError):  # The model's name may be a URL.
            found = try_to_load_from_cache(model.model, name, download_dir, model.revision)
            if isinstance(found, str):
                return Path(found).parent
    return None


def shares_of(config: VllmConfig, caches: Sequence[LayerCache]) -> Iterator[Share]:
    rank, ranks = get_tp_group().rank_in_group, get_tp_group().world_size
    all_layers = config.compilation_config.static_forward_context.values()
    draft_layers = [layer for layer in all_layers if getattr(layer, "is_draft_layer", False)]
    for cache in caches:
        layer = cache.layer
        if layer.is_draft_layer:  # vLLM numbers these from 0 or after the target's, by method.
            model, numbers = config.speculative_config.draft_model_config, []
            key = f"draft.layers.{draft_layers.index(layer)}"
        else:
            model = config.model_config
            numbers = re.findall(r"(?<![^.])\d+(?![^.])", layer.layer_name)
            key = ".".join(["layers", *numbers])
        local, total = layer.num_kv_heads, _total_kv_heads(model, layer, numbers)
        if local == total:
            first = 0
        else:
            replicated = local == 1 and total < ranks
            total = total if replicated else local * ranks
            first = rank * total // ranks
        yield Share(cache, key, total, slice(first, first + local))


def _total_kv_heads(model: Any, layer: Any, numbers: list[str]) -> int:
    """Over all ranks. In MiMo and Gemma 4, layers with a window have more than the others."""
    if layer.sliding_window and hasattr(model.hf_text_config, "swa_num_key_value_heads"):
        return int(model.hf_text_config.swa_num_key_value_heads)
    if numbers and getattr(model.model_arch_config, "per_layer_overrides", None):
        return int(model.model_arch_config[int(numbers[0])].total_num_kv_heads)
    return int(model.get_total_num_kv_heads())
