"""What one timed call computes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

PAGE_SIZE = 128  # Unless a case names another.
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20}
_NAMED_BATCHES = {"ragged": "1x128K+31x2K"}
_MAX_REQUESTS = 1 << 16

Mask = Literal["", "spans", "chunk", "alibi"]  # One that a call adds to its case.


class Heads(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int | None = None  # Where it differs from head_dim.

    @classmethod
    def parse(cls, text: str) -> Heads:
        count = r"([1-9]\d*)"
        match = re.fullmatch(rf"{count}/{count}[/ ]d?{count}(?:/{count})?", text.strip().lower())
        if not match:
            raise ValueError(
                f"heads {text!r} must be Q_HEADS/KV_HEADS/HEAD_DIM[/V_HEAD_DIM], such as 32/8/128"
            )
        q_heads, kv_heads, head_dim, v_head_dim = map(int, match.groups(match[3]))
        heads = cls(q_heads, kv_heads, head_dim, None if v_head_dim == head_dim else v_head_dim)
        if heads.q_heads % heads.kv_heads:
            raise ValueError(f"heads {text!r}: the query heads must be a multiple of the KV heads")
        return heads

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    def __str__(self) -> str:
        values = "" if self.value_dim == self.head_dim else f"/{self.value_dim}"
        return f"{self.q_heads}/{self.kv_heads} d{self.head_dim}{values}"


class Part(NamedTuple):
    """Those requests of a batch that have one length and one number of query tokens."""

    requests: int
    length: int  # This step's tokens included.
    rows: int  # Each request's query tokens. In a Batch, 0 means the case's q_len.


class Batch(NamedTuple):
    name: str
    parts: tuple[Part, ...]

    @classmethod
    def parse(cls, text: str) -> Batch:
        """Reads "8x32K", "1x128K+31x2K", or "1x32K:2048+32x8K", where 2048 are query tokens."""
        text = text.strip().lower()
        parts = []
        for term in _NAMED_BATCHES.get(text, text).upper().split("+"):
            match = re.fullmatch(r"([1-9]\d*)X([1-9]\d*)([KM]?)(?::([1-9]\d*)([KM]?))?", term)
            if not match:
                raise ValueError(
                    f"batch {text!r} must be 'ragged' or REQUESTSxLENGTH[:QUERY_TOKENS] terms "
                    "joined by +, such as 8x32K or 1x32K:2048+32x8K"
                )
            requests, length, unit, rows, rows_unit = match.groups("")
            parts.append(
                Part(int(requests), int(length) * _UNITS[unit], int(rows or 0) * _UNITS[rows_unit])
            )
        if sum(part.requests for part in parts) > _MAX_REQUESTS:
            raise ValueError(f"batch {text!r} has over {_MAX_REQUESTS} requests")
        return cls(text if text in _NAMED_BATCHES else text.upper().replace("X", "x"), tuple(parts))


@dataclass(frozen=True)
class Case:
    """Causal attention for one step of a batch."""

    heads: Heads
    batch: Batch
    q_len: int
    page_size: int = PAGE_SIZE
    window: int | None = None

    def __post_init__(self) -> None:
        for name, value in (("query tokens", self.q_len), ("window", self.window)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        for part in self.parts:
            if part.rows > part.length:
                raise ValueError(
                    f"batch {self.batch.name}: {part.rows} query tokens do not fit in a length of "
                    f"{part.length}, which counts them"
                )

    def __str__(self) -> str:
        rows = "" if all(part.rows for part in self.batch.parts) else f" q{self.q_len}"
        return f"{self.heads}{rows} {self.batch_label}"

    @property
    def batch_label(self) -> str:
        page = f" page {self.page_size}" if self.page_size != PAGE_SIZE else ""
        return self.batch.name + page + (f" window {self.window}" if self.window else "")

    @property
    def parts(self) -> list[Part]:
        return [part._replace(rows=part.rows or self.q_len) for part in self.batch.parts]

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(part.length for part in self.parts for _ in range(part.requests))

    @property
    def rows(self) -> list[int]:
        return [part.rows for part in self.parts for _ in range(part.requests)]

    @property
    def tokens_read(self) -> int:
        return sum(
            requests * min(length, (self.window or length) + rows - 1)
            for requests, length, rows in self.parts
        )

    @property
    def flops(self) -> int:
        """The arithmetic of q.k and p.v, counting only the scores that the mask shows."""
        pairs = sum(
            requests * min(length - row, self.window or length)
            for requests, length, rows in self.parts
            for row in range(rows)
        )
        return 2 * self.heads.q_heads * (self.heads.head_dim + self.heads.value_dim) * pairs
