"""Each call behaves as one of torch's own operators does: when traced, and with `out`."""

import pytest
import torch
from harness import Batch
from linear_harness import make_weight
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import thrud


def rows(count, width, device):
    return torch.randn(count, width).to(device, torch.bfloat16)


def every_call(device):
    """A function of one tensor that uses every operator, and that function's input."""
    batch = Batch("fp6", device, [20, 30], heads=(4, 2))
    cache, table, lengths, slots = batch.cache, batch.table, batch.seq_lens, batch.slots[-2:]
    spans = torch.tensor([[1, 28, 0, 2]], dtype=torch.int32, device=device)
    width = batch.q[0].numel()
    weight, second, bias = rows(width, width, device), rows(8, 8, device), rows(1, width, device)[0]

    def function(x):
        q = thrud.linear(x, weight, bias, x).view(batch.q.shape)
        k = thrud.linear(x, thrud.quantize_weight(weight)).view(batch.q.shape)[:, :2]
        cache.append(k, -k, slots)
        stored = cache.read(slots)
        expanded = torch.empty_like(k), torch.empty_like(k)
        cache.expand(table, spans, *expanded)
        before = thrud.attention(q, cache, table, lengths, return_lse=True, scale=0.001)
        after = thrud.attention(q, cache, table, lengths, k=-k, v=k, slots=slots, return_lse=True)
        masks = {"attention_chunk": 16, "spans": table.new_tensor([[[17, 20]], [[0, 0]]])}
        masked = thrud.attention(q, cache, table, lengths, **masks)
        masked += thrud.attention(q, cache, table, lengths, k=k, v=k, slots=slots, **masks)
        chained = thrud.linear_overlapped(x, weight, second, split=8)
        return *stored, *expanded, *thrud.merge(*before, *after), masked, *chained

    return function, rows(2, width, device)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "thrud":
            self.calls[operator] = arguments
        return operator(*arguments, **(options or {}))


def fp8_as_bytes(value):
    """opcheck compares tensors with allclose, which takes no fp8."""
    is_fp8 = getattr(value, "dtype", None) is torch.float8_e4m3fn
    return value.view(torch.uint8) if is_fp8 else value


def test_opcheck_passes_on_every_operator(device):
    function, x = every_call(device)
    with Recorder() as recorder:
        function(x)
    registered = {name for name in torch._C._dispatch_get_all_op_names() if "thrud::" in name}
    assert {operator.name() for operator in recorder.calls} == registered
    for operator, arguments in recorder.calls.items():
        torch.library.opcheck(operator, tuple(map(fp8_as_bytes, arguments)))


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}])
def test_a_graph_from_make_fx_replays(device, options):
    function, x = every_call(device)
    graph = make_fx(function, **options)(x)
    other = torch.randn_like(x)
    torch.testing.assert_close(graph(other), function(other), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:.*jit.trace", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_of_linear_replays():
    weight, x = rows(8, 16, "cpu"), rows(2, 16, "cpu")
    traced = torch.jit.trace(lambda x: thrud.linear(x, weight), x, check_trace=False)
    assert torch.equal(traced(-x), thrud.linear(-x, weight))


def test_fake_tensors_give_shapes():
    with FakeTensorMode():
        y = thrud.linear(torch.empty(3, 5, 16), torch.empty(24, 16))
    assert y.shape == (3, 5, 24)


def freed(tensor):
    """A view that does not start at its storage's first byte, so that its address is not null."""
    view = torch.stack([tensor.view(torch.uint8)] * 2).view(tensor.dtype)[1]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.usefixtures("many_rows_in_torch")
@pytest.mark.parametrize("count", [2, 200])
@pytest.mark.parametrize("name", ["x", "weight", "bias", "residual", "out"])
def test_linear_refuses_freed_memory(device, name, count):
    arguments = {key: rows(count, 16, device) for key in ("x", "residual", "out")}
    arguments |= {"weight": rows(16, 16, device), "bias": rows(1, 16, device)[0]}
    with pytest.raises(ValueError, match=f"{name} has .* no memory"):
        thrud.linear(**arguments | {name: freed(arguments[name])})


@pytest.mark.parametrize("part", ["data", "block_scales", "scale"])
def test_a_freed_part_of_a_quantised_weight_is_refused(device, part):
    weight, _ = make_weight("nvfp4", 8, 32, torch.bfloat16, device)
    getattr(weight, part).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        thrud.linear(rows(1, 32, device), weight)


@pytest.mark.parametrize(
    "name", ["q", "page_table", "seq_lens", "k", "slots", "causal", "sinks", "out", "workspace"]
)
def test_attention_refuses_freed_memory(device, name):
    batch = Batch("fp6", device, [20, 30], heads=(8, 2))
    arguments = {
        "q": batch.q,
        "page_table": batch.table,
        "seq_lens": batch.seq_lens,
        "k": batch.k[:2],
        "v": batch.v[:2],
        "slots": batch.slots[:2],
        "causal": batch.seq_lens.clone(),
        "sinks": torch.zeros(8, device=device),
        "out": batch.q.clone(),
        "workspace": torch.empty(16, device=device),
    }
    with pytest.raises(ValueError, match=f"{name} has .* no memory"):
        thrud.attention(cache=batch.cache, **arguments | {name: freed(arguments[name])})


def test_a_freed_cache_is_refused(device):
    batch = Batch("fp6", device, [20])
    batch.attend()
    batch.cache.data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"the cache has .* no memory"):
        batch.attend()


def writers():
    batch, x = Batch("bf16", "cpu", [20]), rows(2, 16, "cpu")
    yield batch.q.clone(), lambda out: batch.attend(out=out)
    yield x.clone(), lambda out: thrud.linear(x, rows(16, 16, "cpu"), out=out)


def test_autograd_notices_that_out_was_written():
    for out, write in writers():
        loss = (torch.ones_like(out, requires_grad=True) * out).sum()
        assert write(out) is out
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_out_may_require_a_gradient_only_where_none_is_recorded():
    for out, write in writers():
        with pytest.raises(ValueError, match="out requires a gradient"):
            write(out.requires_grad_())
        with torch.no_grad():
            assert write(out) is out


@pytest.mark.usefixtures("many_rows_in_torch")
@pytest.mark.parametrize("count", [2, 200])
@pytest.mark.parametrize("name", ["x", "weight", "residual"])
def test_an_out_that_partly_overlaps_is_refused_or_right(device, name, count):
    arguments = {"x": rows(count, 16, device), "weight": rows(16, 16, device)}
    arguments["residual"] = rows(count, 16, device)
    expected = thrud.linear(**arguments)
    memory = rows(count + 16, 16, device)
    arguments[name] = memory[: len(arguments[name])].copy_(arguments[name])
    if count == 2:
        with pytest.raises(ValueError, match="must not overlap"):
            thrud.linear(**arguments, out=memory[1 : 1 + count])
    else:
        assert torch.equal(thrud.linear(**arguments, out=memory[1 : 1 + count]), expected)


def test_attentions_out_may_touch_q_but_not_overlap_it(device):
    batch = Batch("fp6", device, [20, 30])
    expected, memory = batch.attend(), batch.q.repeat(3, 1, 1)
    batch.q = memory[2:4]
    for first in 1, 3:
        with pytest.raises(ValueError, match="out must not overlap q"):
            batch.attend(out=memory[first : first + 2])
    for first in 0, 4:
        assert torch.equal(batch.attend(out=memory[first : first + 2]), expected)
