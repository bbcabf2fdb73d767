"""Fits the calibration again when a running engine is given other weights, as trainers do.

Stored pages mean nothing under the new calibration, and only the engine's scheduler can drop them.
So the engine leads: it asks its workers whether their weights changed, and has them fit at the
first step with no request running. Until then they serve correctly with the old calibration.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.core.sched.interface import PauseState

logger = init_logger("vllm.thrud")

# However new weights arrive, one of these is called before they are used.
_CALLS_NEAR_NEW_WEIGHTS = "collective_rpc", "reset_prefix_cache", "resume_scheduler"
_SAMPLED_DTYPES = torch.bfloat16, torch.float16, torch.float32
_SAMPLED_NUMBERS = 64


def sample_weights(models: Iterable[torch.nn.Module], device: torch.device) -> torch.Tensor:
    """The first numbers of each plain vector and matrix, as bits, which other weights change."""
    weights = (parameter.data for model in models for parameter in model.parameters())
    rows = [
        (weight[0] if weight.ndim == 2 else weight)[:_SAMPLED_NUMBERS].to(device, torch.float32)
        for weight in weights
        if type(weight) is torch.Tensor and weight.dtype in _SAMPLED_DTYPES
        if weight.ndim in (1, 2) and weight.numel() and not weight.is_meta
    ]
    return torch.cat(rows).view(torch.int32)


class EngineHooks:
    def __init__(self, core: Any) -> None:
        self._core = core
        self._in_doubt = core.vllm_config.load_config.load_format == "dummy"
        self._stale = False

    def install(self) -> None:
        for name in _CALLS_NEAR_NEW_WEIGHTS:
            self._wrap(name, self._doubt)
        for name in ("step", "step_with_batch_queue"):
            self._wrap(name, self._catch_up)

    def _wrap(self, name: str, before: Callable[..., Any]) -> None:
        """`before` gets the method's arguments. If it gives a result, the method is not called."""
        stock = getattr(self._core, name)

        @functools.wraps(stock)  # vLLM converts a remote call's arguments by the signature.
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return before(*args, **kwargs) or stock(*args, **kwargs)

        setattr(self._core, name, wrapped)

    def _doubt(self, method: object = None, *args: object, **kwargs: object) -> None:
        if method == "thrud_export_calibration":  # What is saved must be the new weights' too.
            while self._catch_up():
                pass
        self._in_doubt = True

    def _catch_up(self) -> Any:
        """Fits if it is due. If a step must come first, it takes that and gives its result."""
        core = self._core
        if not (self._in_doubt or self._stale) or core.scheduler.running or core.is_sleeping():
            return None
        if self._in_doubt:
            self._in_doubt = False
            self._stale = any(core.model_executor.collective_rpc("thrud_has_new_weights"))
        if self._stale:
            core.scheduler.set_pause_state(PauseState.PAUSED_NEW)
            try:
                if core.scheduler.has_requests() or core.batch_queue:
                    return core.step_fn()  # It only clears away the requests that have ended.
                self._refit()
            finally:
                core.scheduler.set_pause_state(PauseState.UNPAUSED)
        return None

    def _refit(self) -> None:
        self._stale = False
        if self._core.scheduler.reset_prefix_cache(reset_connector=True):
            self._core.model_executor.collective_rpc("thrud_refit")
        else:
            logger.warning("Thrud keeps the old weights' calibration, since pages are still in use")
