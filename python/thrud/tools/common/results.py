"""What the tools measure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Speed:
    case: str
    bytes: int = 0
    us: float | None = None
    read_us: float | None = None
    failure: str = ""
