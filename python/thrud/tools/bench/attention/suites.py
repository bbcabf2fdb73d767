"""The named sets of cases, and how Thrud is called in each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

from thrud.tools.bench.attention.cases import PAGE_SIZE, Batch, Case, Heads, Mask

_HEADS = Heads(24, 4, 256), Heads(32, 8, 128)
_GRID = "1x1K", "1x8K", "1x32K", "1x128K", "8x32K", "32x8K", "64x1K", "ragged"

# The cliffs suite takes Thrud's fixed cost from this case.
SHORT_CASE = Case(_HEADS[1], Batch.parse("1x1K"), 1)


@dataclass(frozen=True)
class Options:
    """Where an axis is left empty, each suite has its own values."""

    heads: Sequence[Heads] = ()
    q_lens: Sequence[int] = ()
    batches: Sequence[Batch] = ()
    page_sizes: Sequence[int] = ()
    windows: Sequence[int] = ()
    formats: Sequence[str] = ("fp6", "fp8", "bf16")
    batch_invariant: bool = False
    append: bool = False
    peers: bool = True
    device: str | None = None  # By default the GPU, if there is one.
    threads: int | None = None
    platform: str | None = None  # As in thrud_context.
    layers: Sequence[tuple[Heads, int | None]] = ()  # A model's heads, each with its window.


class Variant(NamedTuple):
    """A way to call Thrud."""

    name: str
    batch_invariant: bool = False
    append: bool = False
    apart: bool = False  # One call for each part of the batch.
    preallocated: bool = False  # With `out` and `workspace`.
    behind: Literal["", "ordinary", "early"] = ""  # The small kernel that runs before each call.
    mask: Mask = ""


THRUD = Variant("thrud")
INVARIANT = Variant("thrud, batch-invariant", batch_invariant=True)
APPEND = Variant("thrud, with append", append=True)
APART = Variant("thrud, parts apart", apart=True)
BEHIND = Variant("thrud, behind a kernel", append=True, behind="ordinary")
BEHIND_EARLY = Variant("thrud, behind a PDL kernel", append=True, behind="early")
PREALLOCATED = Variant("thrud, given out and workspace", preallocated=True)
MASKED = (
    Variant("thrud, with spans", mask="spans"),
    Variant("thrud, with a chunk", mask="chunk"),
    Variant("thrud, with ALiBi", mask="alibi"),
)


def _product(
    options: Options,
    batches: Sequence[str],
    q_lens: Sequence[int] = (1,),
    heads: Sequence[Heads] = _HEADS,
    page_sizes: Sequence[int] = (PAGE_SIZE,),
    windows: Sequence[int | None] = (None,),
) -> Iterator[Case]:
    """All combinations of the axes. The user's take the place of those given here."""
    layers = options.layers or product(options.heads or heads, options.windows or windows)
    for (head, window), q_len, page_size, batch in product(
        layers,
        options.q_lens or q_lens,
        options.page_sizes or page_sizes,
        options.batches or map(Batch.parse, batches),
    ):
        yield Case(head, batch, q_len, page_size, window)


def _grid(options: Options, gpu: bool) -> Iterator[Case]:
    return _product(options, _GRID, (1, 4, 8)) if gpu else _product(options, ["1x32K"], (1, 4))


def _cliffs(options: Options, gpu: bool) -> Iterator[Case]:
    base, many, long = ("8x32K", "256x1K", "1x1M") if gpu else ("1x8K", "256x128", "1x128K")
    small_heads = Heads(9, 3, 64), Heads(32, 8, 64), Heads(64, 8, 64)
    yield SHORT_CASE
    yield from _product(options, [base], range(1, 17))
    yield from _product(options, [base], (1, 4, 8), small_heads)
    yield from _product(options, [base], (1, 4), [Heads(4 * n, 4, 128) for n in range(1, 17)])
    yield from _product(options, [base], page_sizes=(16, 32, 48, 64, 256, 480, 1056))
    yield from _product(options, [many, long], (1, 8))
    yield from _product(options, [base, long], windows=(128, 1024, 4096))


def _shapes(options: Options, gpu: bool) -> Iterator[Case]:
    heads = Heads(32, 4, 96), Heads(32, 4, 192, 128), Heads(32, 4, 512)
    return _product(options, ["8x32K" if gpu else "1x8K"], heads=heads)


def _masks(options: Options, gpu: bool) -> Iterator[Case]:
    return _product(options, ["8x32K" if gpu else "1x8K"])


def _prefill(options: Options, gpu: bool) -> Iterator[Case]:
    return _product(options, ["1x32K:2048" if gpu else "1x2K:2048"])


def _mixed(options: Options, gpu: bool) -> Iterator[Case]:
    return _product(options, ["1x32K:2048+32x8K" if gpu else "1x2K:256+4x2K"], (1, 4))


def _host(options: Options, gpu: bool) -> Iterator[Case]:
    return _product(options, ["1x1K" if gpu else "1x16"], heads=_HEADS[1:])


class Suite(NamedTuple):
    cases: Callable[[Options, bool], Iterator[Case]]
    variants: tuple[Variant, ...] = (THRUD,)
    read: bool = False  # Also times a plain read.
    peers: tuple[str, ...] = ()  # The GPU's. A suite that has any uses SDPA on the CPU.
    peers_use_fp8: bool = False  # Against Thrud's formats of 8 bits or fewer.
    host_time: bool = False

    def peer_format(self, format: str, gpu: bool) -> str:
        """The cache format of the peers that Thrud's `format` is compared with."""
        return "fp8" if gpu and self.peers_use_fp8 and format not in ("bf16", "fp16") else "bf16"


SUITES = {
    "grid": Suite(
        _grid, read=True, peers=("fa3", "xqa-mma", "xqa-wgmma", "fi-fa2"), peers_use_fp8=True
    ),
    "cliffs": Suite(_cliffs),
    "shapes": Suite(_shapes, read=True),
    "masks": Suite(_masks, (THRUD, *MASKED)),
    "prefill": Suite(_prefill, peers=("fa3",)),
    "mixed": Suite(_mixed, (THRUD, APART)),
    "invariance": Suite(_grid, (THRUD, INVARIANT)),
    "append": Suite(_grid, (THRUD, APPEND)),
    "behind": Suite(_grid, (THRUD, BEHIND, BEHIND_EARLY)),
    "host": Suite(_host, (THRUD, PREALLOCATED, APPEND), host_time=True),
}
