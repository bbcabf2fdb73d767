"""What a measurement asks for, and what it finds."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import thrud
from thrud.tools.accuracy.verdict import STRETCHES, Verdict, kl_ratio
from thrud.tools.common.texts import Document, read_documents
from thrud.tools.common.tokens import encode_start

KIND = "thrud accuracy"
UNQUANTISED = "unquantised"
STOCK_FP8 = "fp8"
SCALED_FP8 = "fp8, calibrated"
NVFP4 = "nvfp4, simulated"
FEWEST_TOKENS = STRETCHES

_TEXT = Path(__file__).parent / "text"

# Takes what is being done, and the share of all the work that is finished.
Progress = Callable[[str, float], object]


@dataclass(frozen=True)
class Passage:
    """Of `context` tokens from position `start`, the last `scored` each predict the next."""

    name: str
    start: int
    context: int
    scored: int

    def __str__(self) -> str:
        end = self.start + self.context
        seen = f", with all {self.context:,} in the cache" if self.context > self.scored else ""
        return f"{self.name}: positions {end - self.scored:,} to {end - 1:,}{seen}"


@dataclass(frozen=True)
class Request:
    formats: Sequence[str] = ()  # Beside fp8. Empty: bf16 and every packed format.
    documents: Sequence[Document] = ()  # Empty: the built-in text.
    tokens: int = 512
    context: int | None = None  # None: as long as the device, the model and the text allow.
    lm_head: str | None = None
    calibration: Path | None = None

    def __post_init__(self) -> None:
        for format in self.formats:
            if format not in thrud.formats():
                raise ValueError(f"format {format!r} is not one of {', '.join(thrud.formats())}")
        if self.lm_head is not None:
            from thrud.integrations.common.swaps import HEAD_FORMATS  # It imports torch.

            if self.lm_head not in HEAD_FORMATS:
                known = " or ".join(HEAD_FORMATS)
                raise ValueError(f"the lm_head's format is {self.lm_head!r}, but must be {known}")
        if self.calibration and self.formats and not any(map(thrud.is_packed, self.formats)):
            warnings.warn("the calibration has no effect, as no format is packed", stacklevel=2)
        if self.context and self.context <= self.tokens:
            message = f"a context within the {self.tokens} scored tokens adds no long passage"
            warnings.warn(message, stacklevel=2)
        if self.tokens < FEWEST_TOKENS:
            raise ValueError(f"{self.tokens} tokens are too few to score; {FEWEST_TOKENS} will do")

    def passages(
        self, tokenizer: Any, *, positions: int, usual_context: int, late: bool = True
    ) -> tuple[list[int], list[Passage]]:
        """The text's tokens, and the passages that it and the model have room for."""
        if self.context is not None and self.context > positions:
            raise ValueError(f"a context of {self.context:,} is past the model's {positions:,}")
        wanted = max(self.tokens, usual_context if self.context is None else self.context)
        documents = self.documents or [
            *read_documents(_TEXT / "mixed.txt"),
            *read_documents(_TEXT / "opticks.txt"),
        ]
        enough = max(min(wanted, positions), FEWEST_TOKENS) + 1
        token_ids = encode_start(documents, tokenizer, enough)
        if len(token_ids) <= FEWEST_TOKENS:
            raise ValueError(f"the text has {len(token_ids)} tokens, but needs {FEWEST_TOKENS + 1}")
        if self.context is not None and self.context >= len(token_ids):
            raise ValueError(
                f"a context of {self.context:,} needs more text than these {len(token_ids):,} "
                "tokens; give a longer --text, or a shorter --context"
            )
        context = min(wanted, positions, len(token_ids) - 1)
        scored = min(self.tokens, context)
        passages = [Passage("early", 0, scored, scored)]
        if late and positions > scored:
            passages.append(Passage("late", positions - scored, scored, scored))
        if context > scored:
            passages.append(Passage("long", 0, context, scored))
        return token_ids[: context + 1], passages


@dataclass(frozen=True)
class Score:
    mean_kl: float  # In nats, from the unquantised model.
    p99_kl: float
    top1_agreement: float
    perplexity: float
    stretch_kl: list[float]  # The sum of KL over each of the passage's equal stretches.
    layer_errors: dict[int, float] = field(default_factory=dict)  # Relative L2, of attention.


@dataclass(frozen=True)
class Row:
    name: str
    bytes_per_token: int
    scores: dict[str, Score]  # By passage.


@dataclass(frozen=True)
class Report:
    model: str
    engine: str
    passages: list[Passage]
    rows: list[Row]
    notes: list[str]

    def over_fp8(self, row: Row, passage: Passage) -> float:
        """The row's mean KL as a multiple of stock fp8's."""
        stock = next(other for other in self.rows if other.name == STOCK_FP8)
        base = stock.scores[passage.name].mean_kl
        return row.scores[passage.name].mean_kl / base if base else math.nan

    def verdicts(self) -> list[Verdict]:
        """For each row that is smaller than stock fp8, over all passages together."""
        stock = next(row for row in self.rows if row.name == STOCK_FP8)
        return [
            Verdict(row.name, *ratio, row.bytes_per_token / stock.bytes_per_token)
            for row in self.rows
            if row.bytes_per_token < stock.bytes_per_token
            and (ratio := kl_ratio(_stretch_kl(row), _stretch_kl(stock)))
        ]


def _stretch_kl(row: Row) -> list[float]:
    """The early and the late passage are the same tokens, so their stretches count as one."""
    return list(map(sum, zip(*(score.stretch_kl for score in row.scores.values()), strict=True)))


def with_head(name: str, head_format: str) -> str:
    return f"{name} + {head_format} head"
