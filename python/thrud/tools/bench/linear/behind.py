"""Times calls as a model makes them: each follows a small kernel, such as a norm."""

import torch

from thrud.tools.common.clocks import Call, Clock

_VALUES = 5120
_LEAST_US = 0.01  # Noise must not make a time negative.


class BehindClock:
    """Takes the small kernel's own time off. That kernel does not let its successor start early."""

    def __init__(self, clock: Clock, device: torch.device) -> None:
        self._clock = clock
        self._values = torch.ones(_VALUES, device=device)
        self._own_us = clock.time(lambda index: self._values.mul_(1))

    def time(self, call: Call, rough: bool = False) -> float:
        both = self._clock.time(lambda index: (self._values.mul_(1), call(index)), rough)
        return max(both - self._own_us, _LEAST_US)
