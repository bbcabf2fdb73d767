"""Thrud's part in a worker's start-up, in the order that vLLM calls it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import max_decode_query_len

import thrud
from thrud.integrations.common.layers import head_bytes
from thrud.integrations.vllm import (
    banner,
    calibration,
    capacity,
    connectors,
    prefill,
    refit,
    selection,
    spans,
)
from thrud.integrations.vllm.configuration import STANDARD_REMEDY, calibration_file, configure
from thrud.integrations.vllm.layer import LayerCache, ThrudImpl
from thrud.integrations.vllm.settings import (
    PACKED_DTYPES,
    cache_format,
    fits_calibration,
    packed_dtype,
)

logger = init_logger("vllm.thrud")


class WorkerHooks:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._config = worker.vllm_config
        self._served: list[Any] = []
        self._fallen_back: list[Any] = []
        self._caches: list[LayerCache] = []
        self._calibration_source: str | None = None
        self._routes: list[str] = []

    def install(self) -> None:
        configure(self._config)
        try:
            thrud.check_device(self._worker.device)
        except thrud.UnsupportedError as error:
            remedy = "To start without Thrud, drop --attention-backend and --kv-cache-dtype."
            raise thrud.UnsupportedError(f"{error}\n{remedy}") from None
        selection.install()
        self._wrap("load_model", self._loading)
        self._wrap("determine_available_memory", self._releasing)
        self._wrap("determine_available_memory", self._choosing_routes)
        self._wrap("compile_or_warm_up_model", self._warming_up)
        self._wrap("extend_kv_cache", self._extending)
        self._wrap("shutdown", self._releasing)
        for name in ("get_kv_cache_layer_configs", "get_kv_cache_spec"):  # Before 0.35, the second.
            self._wrap(name, self._sizing_pages, self._worker.model_runner)
        self._worker.thrud_has_new_weights = self._has_new_weights
        self._worker.thrud_refit = self._refit
        self._worker.thrud_token_bytes = self._token_bytes
        self._worker.thrud_export_calibration = lambda: calibration.export(
            self._config, self._packed_caches()
        )

    def _wrap(self, name: str, hook: Callable[[], Iterator[None]], owner: Any = None) -> None:
        """Runs `hook` around a method of this worker, or `owner`, if this vLLM has that method."""
        owner = owner or self._worker
        if hasattr(owner, name):
            setattr(owner, name, contextlib.contextmanager(hook)()(getattr(owner, name)))

    def _loading(self) -> Iterator[None]:
        yield
        # Now is after the pools that sleep mode empties, and before memory is measured.
        self._find_layers()
        self._unsized_cache = copy.copy(self._config.cache_config)
        size = max(map(self._workspace_size, self._served), default=0)
        workspace = torch.empty(size, dtype=torch.uint8, device=self._worker.device)
        for layer in self._served:
            layer.impl.workspace = workspace
            layer.impl.takes_spans = spans.takes_spans(self._config, layer)
            layer.impl.place_slopes(self._worker.device)
        if file := calibration_file(self._config):
            calibration.load(self._config, self._packed_caches(), file)
            connectors.pin_calibration(self._config, file.fingerprint)
            self._calibration_source = f"{file.path} ({file.fingerprint})"

    def _sizing_pages(self) -> Iterator[None]:
        with set_current_vllm_config(self._config):  # A page's size depends on the other layers.
            yield

    def _choosing_routes(self) -> Iterator[None]:
        # Now the block size is known, and the memory that the routes need is yet to be measured.
        self._routes = prefill.choose_routes(self._config, self._served, self._worker.device)
        yield

    def _releasing(self) -> Iterator[None]:
        yield
        for cache in self._caches:
            cache.release()

    def _warming_up(self) -> Iterator[None]:
        # Before any graph is captured, since the recorders need every step to pass through Python.
        with torch.inference_mode():
            if fits_calibration(self._config):
                how = calibration.fit(self._worker, self._packed_caches())
                self._calibration_source = f"fitted at start-up {how}"
            for cache in self._caches:
                cache.release()
                cache.view(cache.layer.kv_cache)
            prefill.warm_up(self._served)
        yield
        if fits_calibration(self._config):  # Only now have the weight swaps finished.
            self._fitted_weights = self._sample_weights()
        if not getattr(self._config.cache_config, "enable_extensible_kv_cache", False):
            self._show_banner()

    def _extending(self) -> Iterator[None]:
        yield
        self._show_banner()  # Only now does an extensible cache have its size.

    def _show_banner(self) -> None:
        plans = self._compare_plans() if self._worker.rank == 0 else None
        facts = self._served, self._fallen_back, self._calibration_source, plans, self._routes
        banner.log(self._worker, lambda: banner.attention_rows(self._worker, *facts))

    def _compare_plans(self) -> capacity.Comparison | None:
        try:
            plans = capacity.compare(self._config, self._unsized_cache)
        except Exception as error:  # The model or its settings may rule the other dtypes out.
            logger.warning("Thrud could not compare its cache with fp8's: %r", error)
            return None
        if plans and packed_dtype(self._config):
            for shortfall in capacity.shortfalls(self._config, plans):
                logger.warning(shortfall)
        return plans

    def _has_new_weights(self) -> bool:
        if getattr(self._worker, "has_incomplete_weight_update", lambda: False)():
            return False
        return not torch.equal(self._sample_weights(), self._fitted_weights)

    @torch.inference_mode()
    def _refit(self) -> None:
        how = calibration.fit(self._worker, self._packed_caches())
        self._fitted_weights = self._sample_weights()
        calibration.put_in_place(self._config, self._packed_caches())
        logger.info("Thrud fitted its calibration to the new weights, %s", how)

    def _sample_weights(self) -> torch.Tensor:
        runner = self._worker.model_runner
        models = runner.get_model(), getattr(runner.speculator, "model", None)
        modules = (model for model in models if isinstance(model, torch.nn.Module))
        return refit.sample_weights(modules, self._worker.device)

    def _token_bytes(self) -> dict[str, int]:
        """What a token takes in each of this rank's caches, with the heads of all ranks."""
        return {
            key: heads * head_bytes(cache.format, cache.layer.head_size, cache.layer.head_size_v)
            for cache, key, heads, _ in calibration.shares_of(self._config, self._caches)
        }

    def _packed_caches(self) -> list[LayerCache]:
        return [cache for cache in self._caches if thrud.is_packed(cache.format)]

    def _find_layers(self) -> None:
        layers = get_layers_from_vllm_config(self._config, AttentionLayerBase)
        for name, layer in layers.items():
            if isinstance(getattr(layer, "impl", None), ThrudImpl):
                self._served.append(layer)
            elif getattr(layer, "kv_cache_dtype", None) in PACKED_DTYPES:
                raise thrud.UnsupportedError(
                    f"The model gives {name} the backend {layer.get_attn_backend().get_name()}, "
                    f"which cannot read {layer.kv_cache_dtype}. {STANDARD_REMEDY}."
                )
            elif not layer.get_attn_backend().is_ssm():
                self._fallen_back.append(layer)

        @functools.cache
        def cache_of(name: str) -> LayerCache:
            layer = layers[name]
            if layer.kv_sharing_target_layer_name:
                return cache_of(layer.kv_sharing_target_layer_name)
            format = cache_format(layer.kv_cache_dtype, layer.dtype)
            assert format is not None
            self._caches.append(LayerCache(layer, format))
            return self._caches[-1]

        for layer in self._served:
            layer.impl.cache = cache_of(layer.layer_name)

    def _workspace_size(self, layer: Any) -> int:
        scheduler = self._config.scheduler_config
        requests = scheduler.max_num_seqs
        tokens = scheduler.max_num_batched_tokens + requests * max_decode_query_len(self._config)
        if chunk := getattr(layer, "attention_chunk_size", None):  # Each chunk becomes a request.
            requests = 2 * requests + tokens // chunk
        return thrud.workspace_size(
            max_requests=requests, max_tokens=tokens, device=self._worker.device, **layer.impl.shape
        )
