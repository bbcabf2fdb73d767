"""Page tables for made-up requests."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

STORED_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}


def ints(values: Iterable[int], device: torch.device) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=device)


class Paging:
    """Shuffled pages for requests of these lengths, in a table that covers `context` or more."""

    def __init__(
        self, lengths: Sequence[int], page_size: int, device: torch.device, context: int = 0
    ) -> None:
        self.counts = [-(-length // page_size) for length in lengths]
        self.order = torch.randperm(sum(self.counts), dtype=torch.int32, device=device)
        width = max(*self.counts, -(-context // page_size))
        used = torch.arange(width, device=device) < ints(self.counts, device)[:, None]
        self.table = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, self.order)

        sizes = ints(lengths, device)
        request = torch.repeat_interleave(sizes.long())
        position = torch.arange(len(request), device=device) - (sizes.cumsum(0) - sizes)[request]
        pages = self.table[request, position // page_size].long()
        self.slots = pages * page_size + position % page_size
