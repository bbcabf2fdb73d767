"""What is measured of an engine."""

from dataclasses import dataclass, field
from typing import Any

from thrud.tools.bench.engine.plan import Plan
from thrud.tools.common.results import Run

KIND = "thrud bench engine"


@dataclass(frozen=True)
class Start:
    engine: str
    seconds: float
    cache_tokens: int
    swaps: dict[str, str]  # The banner's lines.
    machine: dict[str, Any]


@dataclass(frozen=True)
class Timing:
    engine: str
    case: str
    step_ms: float
    prefill_seconds: float


@dataclass(frozen=True)
class Kernel:
    """One kernel's part in a decode step of the first case."""

    engine: str
    name: str
    calls: float
    us: float


@dataclass
class Results:
    plan: Plan
    starts: list[Start] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def add(self, result: Start | Timing | Kernel) -> None:
        if isinstance(result, Start):
            self.starts.append(result)
        elif isinstance(result, Timing):
            self.timings.append(result)
        else:
            self.kernels.append(result)

    def speed_up(self, timing: Timing) -> float | None:
        """Of a decode step, over the fastest stock engine in the same case."""
        stock = [x for x in self.timings if x.case == timing.case and x.engine.startswith("stock")]
        return min(x.step_ms for x in stock) / timing.step_ms if stock else None

    def as_run(self) -> Run:
        machine = self.starts[0].machine if self.starts else {}
        facts = {name: value for name, value in vars(self).items() if name != "timings"}
        return Run(KIND, machine, self.timings, facts)
