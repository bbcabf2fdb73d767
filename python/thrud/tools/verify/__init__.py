"""`thrud verify`: every format and feature against the float64 reference, and then speed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import thrud
from thrud._files.reading import with_type
from thrud.tools.common import platforms
from thrud.tools.common.devices import choose_device
from thrud.tools.common.machine import describe_machine
from thrud.tools.common.results import Speed
from thrud.tools.verify import attention, linear
from thrud.tools.verify.scene import TOLERANCE, Scene


@dataclass(frozen=True)
class Check:
    group: str  # "attention" or "linear".
    feature: str
    format: str
    case: str
    error: float | None  # Relative L2. None if it did not finish.
    failure: str = ""


@dataclass
class Report:
    machine: dict[str, Any]
    checks: list[Check] = field(default_factory=list)
    speeds: list[Speed] = field(default_factory=list)

    @property
    def failures(self) -> list[str]:
        wrong = [f"{c.feature}, {c.format} {c.case}: {c.failure}" for c in self.checks if c.failure]
        return wrong + [f"timing {s.case}: {s.failure}" for s in self.speeds if s.failure]


def run(
    device: str | None = None,
    formats: Sequence[str] = (),
    *,
    timing: Callable[[torch.device, Sequence[str]], list[Speed]] | None = None,
    progress: Callable[[str], None] = lambda doing: None,
) -> Report:
    """A check that fails or raises is recorded, and the others still run.

    `timing` measures speed, once all checks have passed.
    """
    where = _device(device)
    formats = list(dict.fromkeys(formats or thrud.formats()))
    for format in formats:
        thrud.is_packed(format)  # Refuses an unknown name.
    report = Report(_describe(where))
    if where.type == "cuda":
        torch.cuda.set_device(where)
    for format in formats:
        progress(format)
        for head_dim, v_head_dim in attention.head_shapes(format):
            scene = Scene(format, head_dim, v_head_dim, where)
            case = f"d{head_dim}" if v_head_dim == head_dim else f"d{head_dim}/{v_head_dim}"
            for feature, check in attention.checks(scene).items():
                report.checks.append(_attempt("attention", feature, format, case, check))
    progress("linear layers")
    for weights in linear.WEIGHTS:
        for feature, method in linear.checks(weights).items():
            check = partial(method, weights, where)
            report.checks.append(_attempt("linear", feature, weights, "weights", check))
    if timing and not report.failures:
        progress("speed")
        report.speeds = timing(where, formats)
    return report


def _attempt(group: str, feature: str, format: str, case: str, check: Callable[[], float]) -> Check:
    result = partial(Check, group, feature, format, case)
    try:
        error = check()
    except Exception as fault:
        return result(None, with_type(fault))
    if not math.isfinite(error):
        return result(None, "the result is not finite")
    limit = attention.storage_limit(format) if feature == attention.STORAGE else TOLERANCE
    return result(error, f"{error:.2%} off, over {limit:.2%}" if error > limit else "")


def _device(name: str | None) -> torch.device:
    """A GPU that this build cannot use is an error, not a reason to pass on the CPU."""
    device = choose_device(name, insist_on_gpu=True)
    if name is None and device.type == "cpu" and (gpu := platforms.first_gpu()):
        raise ValueError(
            f"torch {torch.__version__} cannot use the {gpu.device_name}: install a torch built "
            "for it, or check the CPU alone with --device cpu"
        )
    return device


def _describe(device: torch.device) -> dict[str, Any]:
    machine = describe_machine(device) | {"built_for": thrud.cuda_architectures()}
    if device.type == "cuda":
        machine["arch"] = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    shape: dict[str, Any] = {"q_heads": 24, "kv_heads": 4, "head_dim": 256, "q_len": 4}
    return machine | {"kernel": thrud.kernel_name(format="fp6", device=device, **shape)}
