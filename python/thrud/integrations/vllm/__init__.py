"""The vLLM plugin: `--attention-backend THRUD` and Thrud's cache dtypes.

vLLM calls `register` in every one of its processes, whether or not Thrud is chosen, so this module
only names things. The rest is imported by the first hook that finds Thrud in a configuration.
"""

import functools
import itertools
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from thrud.integrations.vllm import mjolnir
from thrud.integrations.vllm.settings import (
    BACKEND_NAME,
    PACKED_DTYPES,
    PackedDtype,
    fits_calibration,
    selects_thrud,
    swaps_weights,
    switch,
)

if TYPE_CHECKING:
    from vllm import LLM

__all__ = ["register", "save_calibration"]

_OLDEST_VLLM = (0, 33)


def register() -> None:
    """The `vllm.general_plugins` entry point. Safe to repeat."""
    if switch("THRUD_DISABLE", default=False):
        return
    mjolnir.refuse_to_mix()
    mjolnir.adopt_variables()
    if not switch("THRUD_DISABLE", default=False):  # Mjolnir has a name for that too.
        _register_once()


def save_calibration(llm: "LLM", path: str | os.PathLike[str]) -> None:
    """Writes the calibration that `llm` serves with, as a file for `THRUD_CALIBRATION`."""
    from thrud.integrations.vllm import calibration

    calibration.save(llm, path)


@functools.cache
def _register_once() -> None:
    import vllm

    # A build from an untagged checkout has no release number, so it is assumed to be new.
    release = re.match(r"(\d+)\.(\d+)\.\d", vllm.__version__)
    if release and (int(release[1]), int(release[2])) < _OLDEST_VLLM:
        _refuse_when_selected(vllm.__version__)
        return
    _register_backend()
    for dtype in PACKED_DTYPES.values():
        _register_cache_dtype(dtype)
    _hook_configuration()
    _hook_workers()
    if "vllm.v1.engine.core" in sys.modules:  # Otherwise only a configuration can lead to one.
        _hook_engines()


def _register_backend() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(BACKEND_NAME, f"{__name__}.backend.ThrudBackend")
    mjolnir.alias_backend(AttentionBackendEnum[BACKEND_NAME])
    # A spawned process unpickles its configuration before it loads any plugin.
    AttentionBackendEnum[BACKEND_NAME].__reduce_ex__ = lambda protocol: (_backend_member, ())


def _backend_member() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    _register_once()
    return AttentionBackendEnum[BACKEND_NAME]


def _register_cache_dtype(dtype: PackedDtype) -> None:
    import torch
    from vllm.config.cache import register_kv_cache_dtype
    from vllm.v1.kv_cache_interface import KVQuantMode

    class Handler:
        name = dtype.name

        def torch_dtype(self) -> Any:
            return getattr(torch, dtype.storage)

        def quant_mode(self) -> Any:
            return KVQuantMode.CUSTOM

    register_kv_cache_dtype(dtype.name)(Handler)


def _hook_configuration() -> None:
    """Settles Thrud's part of a configuration before any process is started for it."""
    arguments = sys.modules.get("vllm.engine.arg_utils")
    if arguments is None:  # A worker, which is handed a finished configuration.
        return
    create = arguments.EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(chosen: Any, *args: Any, **kwargs: Any) -> Any:
        has_backend = chosen.attention_backend or chosen.attention_config.backend
        if chosen.kv_cache_dtype in PACKED_DTYPES and not has_backend:
            chosen.attention_backend = BACKEND_NAME  # Or Gemma 4 would name a stock one.
        config = create(chosen, *args, **kwargs)
        if selects_thrud(config):
            from thrud.integrations.vllm.configuration import configure

            configure(config)
            _hook_engines()
        if swaps_weights(config):
            from thrud.integrations.vllm.weights import options

            options.configure(config)
        return config

    arguments.EngineArgs.create_engine_config = create_engine_config


def _hook_workers() -> None:
    """vLLM has no start-up callbacks, and `--worker-cls` is the user's to set."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    start = WorkerWrapperBase.init_device

    @functools.wraps(start)
    def init_device(wrapper: Any) -> None:
        start(wrapper)
        if swaps_weights(wrapper.vllm_config):  # First, so that it warms up after calibration.
            from thrud.integrations.vllm.weights.hooks import WeightHooks

            WeightHooks(wrapper.worker).install()
        if selects_thrud(wrapper.vllm_config):
            from thrud.integrations.vllm.worker import WorkerHooks

            WorkerHooks(wrapper.worker).install()

    WorkerWrapperBase.init_device = init_device


@functools.cache
def _hook_engines() -> None:
    """An engine loads plugins inside its constructor, so this wraps a method that comes later."""
    from vllm.v1.engine.core import EngineCore

    initialize = EngineCore._initialize_kv_caches

    @functools.wraps(initialize)
    def initialize_kv_caches(core: Any, config: Any) -> Any:
        if fits_calibration(config):
            from thrud.integrations.vllm.refit import EngineHooks

            EngineHooks(core).install()
        return initialize(core, config)

    EngineCore._initialize_kv_caches = initialize_kv_caches


def _refuse_when_selected(version: str) -> None:
    """Old releases cannot be given the names, and would only call them invalid."""
    from vllm.engine.arg_utils import EngineArgs

    names = {name.casefold() for name in (BACKEND_NAME, *PACKED_DTYPES)}
    reason = (
        f"Thrud needs vLLM {'.'.join(map(str, _OLDEST_VLLM))} or later, but this is {version}. "
        "Upgrade vLLM, or drop --attention-backend THRUD and its --kv-cache-dtype."
    )
    words = [part for word in sys.argv[1:] for part in word.casefold().split("=")]
    for flag, value in itertools.pairwise(words):
        if flag.startswith("-") and flag.endswith(("backend", "dtype")) and value in names:
            raise SystemExit(reason)
    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = getattr(arguments, "attention_backend", None), arguments.kv_cache_dtype
        if any(str(value).casefold() in names for value in chosen):
            raise RuntimeError(reason)
        return create(arguments, *args, **kwargs)

    EngineArgs.create_engine_config = create_engine_config
