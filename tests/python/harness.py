"""A batch on shuffled pages, and attention in float64 that shares no code with Thrud."""

import itertools
import math

import torch

import thrud

STORED_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}


def ints(values, device):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def input_type(format):
    return torch.float16 if format == "fp16" else torch.bfloat16


def relative_error(actual, expected):
    difference = actual.double().cpu() - expected.double().cpu()
    return (difference.norm() / expected.double().norm().clamp_min(1e-300).cpu()).item()


class Batch:
    """Requests of the given lengths, whose last `rows` tokens are the step. All are stored.

    `dim` is one head dim, or K's and V's.
    """

    def __init__(
        self, format, device, lengths, rows=None, *, heads=(8, 1), dim=128, page=16, cache=None
    ):
        self.device, self.dtype, self.page = device, input_type(format), page
        self.lengths, self.rows = lengths, rows or [1] * len(lengths)
        width = max(-(-max(lengths) // page), 1)
        pages = len(lengths) * width
        dim, v_dim = dim if isinstance(dim, tuple) else (dim, dim)
        self.cache = cache or thrud.PagedCache(
            pages, page, heads[1], dim, v_head_dim=v_dim, format=format, device=device
        )
        self.table = torch.randperm(pages).view(-1, width).to(device, torch.int32)
        self.seq_lens = ints(lengths, device)
        self.q_starts = ints(itertools.accumulate(self.rows, initial=0), device)
        self.slots = torch.cat([self.slots_of(r, length) for r, length in enumerate(lengths)])
        self.q = self.random(sum(self.rows), heads[0], dim)
        self.k, self.v = (self.random(sum(lengths), heads[1], x) for x in (dim, v_dim))
        self.store()

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def slots_of(self, request, length):
        positions = torch.arange(length, device=self.device)
        return (
            self.table[request, positions // self.page].long() * self.page + positions % self.page
        )

    def store(self, k=None, v=None):
        """Stores new keys or values: tensors, or one number for all."""
        for mine, new in ((self.k, k), (self.v, v)):
            if new is not None:
                mine[:] = new
        self.cache.append(self.k, self.v, self.slots)

    def use_value_gain(self):
        """Gives each value channel its own size, and the cache a gain that undoes it."""
        sizes = torch.randint(-2, 5, self.v.shape[1:]).exp2()
        keys = self.cache.calibration
        self.cache.enable_value_gain()
        self.cache.set_calibration(thrud.Calibration(keys.offset, keys.gain, sizes))
        self.store(v=self.v * sizes.to(self.device))

    def attend(self, **options):
        options.setdefault("q_starts", self.q_starts)
        return thrud.attention(self.q, self.cache, self.table, self.seq_lens, **options)

    def expected(self, *, exact=False, causal=True, tree_mask=None, spans=None, **options):
        """Output and LSE over what the cache holds, or with `exact` over k and v as given."""
        q = self.q.double().cpu()
        out = q.new_zeros(*q.shape[:2], self.v.shape[2])
        lse = torch.full(q.shape[:2], -math.inf, dtype=torch.float64)
        starts, lengths = self.q_starts.tolist(), self.seq_lens.tolist()
        for request, length in enumerate(lengths):
            rows = slice(starts[request], starts[request + 1])
            if exact:
                k, v = self.k.split(lengths)[request], self.v.split(lengths)[request]
            else:
                k, v = self.cache.read(self.slots_of(request, length))
            out[rows], lse[rows] = attend_request(
                q[rows],
                k.double().cpu(),
                v.double().cpu(),
                causal=bool(causal[request]) if torch.is_tensor(causal) else causal,
                tree=None if tree_mask is None else tree_mask[rows].cpu(),
                spans=() if spans is None else spans[request].tolist(),
                **options,
            )
        return out, lse

    def check(self, out=None, lse=None, **options):
        """Holds a result, by default a new one, to the documented error."""
        if out is None:
            out, lse = self.attend(return_lse=True, **options)
        options.pop("batch_invariant", None)
        options.pop("max_q_len", None)
        expected_out, expected_lse = self.expected(**options)
        assert relative_error(out, expected_out) <= 0.005
        if lse is not None:
            torch.testing.assert_close(lse.double().cpu(), expected_lse, atol=0.02, rtol=0.002)


def attend_request(q, k, v, *, scale=None, softcap=None, sinks=None, alibi_slopes=None, **mask):
    rows, heads, dim = q.shape
    grouped = q.unflatten(1, (k.shape[1], -1))
    logits = torch.einsum("nhgd,thd->nhgt", grouped, k) * (dim**-0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if alibi_slopes is not None:
        distance = (torch.arange(len(k) - rows, len(k))[:, None] - torch.arange(len(k))).abs()
        logits -= alibi_slopes.double().cpu().view(*logits.shape[1:3], 1) * distance[:, None, None]
    logits.masked_fill_(~visible(rows, len(k), **mask)[:, None, None], -math.inf)
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double().cpu().view(lse.shape[1:]))
    weights = (logits - lse[..., None]).exp().nan_to_num(0)
    out = torch.einsum("nhgt,thd->nhgd", weights, v)
    return out.reshape(rows, heads, v.shape[2]), lse.reshape(rows, heads)


def visible(
    rows,
    length,
    causal,
    window=None,
    tree=None,
    *,
    window_ahead=None,
    attention_chunk=None,
    spans=(),
    spans_in_window=False,
):
    """[rows, length]: which tokens each row sees."""
    start = length - rows
    row_places, places = torch.arange(start, length), torch.arange(length)
    seen = places <= row_places[:, None] if causal else torch.ones(rows, length, dtype=torch.bool)
    if tree is not None:
        seen[:, start:] = shown = (tree[:, None] >> torch.arange(rows) & 1).bool()
        places[start:] = row_places = start + shown.sum(1) - 1
    own = row_places[:, None]
    earliest, end = own - (window or math.inf) + 1, own + (window_ahead or window or math.inf)
    if attention_chunk is not None:
        chunk_start = own // attention_chunk * attention_chunk
        earliest, end = earliest.maximum(chunk_start), end.minimum(chunk_start + attention_chunk)
    seen &= places >= earliest
    if not causal:
        seen &= places < end
    for first, last in spans:
        shared = (first <= own) & (own < last) & (first <= places) & (places < last)
        seen |= shared & (places >= earliest) if spans_in_window else shared
    return seen


def tree_of(parents):
    """The mask of nodes whose parents come before them; a root's is None."""
    masks = []
    for node, parent in enumerate(parents):
        masks.append(1 << node | (0 if parent is None else masks[parent]))
    return masks
