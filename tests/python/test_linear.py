"""thrud.linear's results, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_harness import DTYPES, E2M1, KINDS, assert_product, make_weight, placed, run_kernel

import thrud
from thrud._core.arguments import forced_platform

every_kind = pytest.mark.parametrize("kind", KINDS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp16"])

PLATFORMS = {"cpu": [None, "portable"], "cuda": [None, "rtx30", "a100"]}
SETTINGS = st.tuples(*(st.just(0) | st.integers(1, most) for most in (300, 300, 3000, 10)))


def rows_of(m, width, dtype, device, **place):
    return placed(torch.randn(m, width).to(dtype), device, **place)


@every_kind
@every_dtype
@settings(max_examples=30)
@given(data=st.data())
def test_any_shape_layout_and_settings(device, kind, dtype, data):
    draw = data.draw
    m = draw(st.integers(1, 16) | st.integers(17, 140))
    n = draw(st.integers(1, 40) | st.integers(41, 700))
    k = draw(st.integers(1, 20) | st.integers(21, 150)) * (16 if "nvfp4" in kind else 8)

    def place():
        return {name: draw(st.sampled_from([0, 0, 0, 16, 3])) for name in ("gap", "offset")}

    weight, values = make_weight(kind, n, k, dtype, device, **place())
    x = rows_of(m, k, dtype, device, **place())
    bias = rows_of(1, n, dtype, device, **place())[0] if draw(st.booleans()) else None
    residual = rows_of(m, n, dtype, device, **place()) if draw(st.booleans()) else None
    wide = torch.full((m + 1, n + 3), 7, dtype=dtype, device=device)
    options = {name: draw(st.booleans()) for name in ("constant", "row_invariant")}
    with forced_platform(draw(st.sampled_from(PLATFORMS[device]))):
        y = run_kernel(x, weight, bias, residual, wide[:m, 1 : n + 1], draw(SETTINGS), **options)
    assert_product(y, x, values, bias, residual)
    y.fill_(7)
    assert (wide == 7).all()


@every_kind
@pytest.mark.usefixtures("many_rows_in_torch")
@settings(max_examples=20)
@given(m=st.integers(1, 80), half=st.integers(1, 300), k=st.integers(1, 40), added=st.booleans())
def test_the_silu_gate(device, kind, m, half, k, added):
    weight, values = make_weight(kind, 2 * half, 16 * k, torch.float16, device)
    x, bias, residual = (
        rows_of(*shape, torch.float16, device) for shape in ((m, 16 * k), (1, 2 * half), (m, half))
    )
    y = thrud.linear(x, weight, *(bias[0], residual) * added, activation="silu_gate")
    gate, up = (x.cpu().double() @ values.T + added * bias.cpu().double()).chunk(2, dim=1)
    expected = gate * gate.sigmoid() * up + added * residual.cpu().double()
    torch.testing.assert_close(y.cpu().double(), expected, rtol=4e-3, atol=4e-3)


@every_kind
@pytest.mark.parametrize("m", [1, 16, 64])
def test_a_layer_sized_weight(device, kind, m):
    weight, values = make_weight(kind, 2112, 1536, torch.bfloat16, device)
    x = rows_of(m, 1536, torch.bfloat16, device)
    y = run_kernel(x, weight, constant=True)
    assert_product(y, x, values)
    assert torch.equal(y, run_kernel(x, weight))


@every_dtype
def test_every_code_is_read_exactly(device, dtype):
    codes = torch.arange(256).byte()
    codes = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)
    one, identity = torch.ones(1, device=device), torch.eye(16, dtype=dtype, device=device)
    fp8 = thrud.Fp8Weight(codes.view(16, 16).to(device), one)
    assert torch.equal(thrud.linear(identity, fp8).T.cpu().double(), codes.view(16, 16).double())

    data = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]).byte().repeat(256, 1)
    nvfp4 = thrud.Nvfp4Weight(data.to(device), codes[:, None].to(device), one)
    expected = codes.double()[:, None] * E2M1
    assert torch.equal(thrud.linear(identity, nvfp4).T.cpu().double(), expected)


@every_kind
def test_an_invariant_row_ignores_its_neighbours_and_the_settings(device, kind):
    weight, _ = make_weight(kind, 700, 2320, torch.float16, device)
    x = rows_of(150, 2320, torch.float16, device)
    whole = thrud.linear(x, weight, row_invariant=True)
    for first, count in (0, 1), (77, 1), (5, 9), (20, 16), (3, 17), (70, 65):
        rows = slice(first, first + count)
        assert torch.equal(thrud.linear(x[rows], weight, row_invariant=True), whole[rows])
        other = run_kernel(x[rows], weight, settings=(3, 200, 256, 2), row_invariant=True)
        assert torch.equal(other, whole[rows])


def test_a_nan_stays_in_its_row_and_column(device):
    weight, _ = make_weight("plain", 50, 72, torch.bfloat16, device)
    x = rows_of(5, 72, torch.bfloat16, device)
    x[4, 71], weight[49, 0] = torch.nan, torch.inf
    y = run_kernel(x, weight)
    assert y[:4, :49].isfinite().all()
    assert y[4].isnan().all()
    assert y[:4, 49].isinf().all()


@pytest.mark.usefixtures("many_rows_in_torch")
@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (5, 40), (0,), (2, 0)], ids=str)
def test_leading_axes_by_either_kernel(device, leading):
    weight, values = make_weight("plain", 2048, 256, torch.bfloat16, device)
    x, bias, residual = (
        torch.randn(shape).to(device, torch.bfloat16)
        for shape in ((*leading, 256), 2048, (*leading, 2048))
    )
    for added in (None, None), (bias, None), (None, residual), (bias, residual):
        y = thrud.linear(x, torch.nn.Parameter(weight), *added)
        assert not y.requires_grad
        assert_product(y, x, values, *added, roundings=3)
    out = residual.clone()
    assert thrud.linear(x, weight, bias, out, out) is out
    assert torch.equal(out, y)


def test_transposed_and_expanded_inputs(device):
    weight, values = make_weight("plain", 24, 16, torch.float16, device)
    x = rows_of(16, 4, torch.float16, device).T
    residual = rows_of(1, 24, torch.float16, device).expand(4, 24)
    assert_product(run_kernel(x, weight, residual=residual), x, values, residual)


@every_kind
def test_float32_on_the_cpu(kind):
    weight, values = make_weight(kind, 70, 1040, torch.float32, "cpu")
    x = torch.randn(7, 1040)
    assert_product(run_kernel(x, weight), x, values)


@pytest.mark.usefixtures("many_rows_in_torch")
@pytest.mark.parametrize("m", [1, 16, 40])
@pytest.mark.parametrize(
    ("n", "k", "split", "n2", "k2"),
    [(6288, 512, 6144, 1536, 128), (77, 40, 13, 5, 8), (900, 264, 8, 70, 520), (16, 8, 0, 3, 16)],
)
def test_overlapped_projections(device, m, n, k, split, n2, k2):
    weight, values = make_weight("plain", n, k, torch.bfloat16, device)
    second, second_values = make_weight("plain", n2, k2, torch.bfloat16, device)
    for constant in False, True:
        x = rows_of(m, k, torch.bfloat16, device)
        y, z = thrud.linear_overlapped(x, weight, second, split=split, constant=constant)
        assert_product(y, x, values, roundings=2)
        assert_product(z, y[:, split : split + k2], second_values, roundings=2)


# ---- Quantised weights ---------------------------------------------------------------------------


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
def test_quantizing_rounds_as_torch_does(device, dtype):
    source = (torch.randn(67, 200) * torch.logspace(-3, 3, 67)[:, None]).to(dtype)
    weight = thrud.quantize_weight(placed(source, device, gap=5))
    scale = source.float().abs().amax(1) / 448
    codes = (source.float() / scale[:, None]).to(torch.float8_e4m3fn)
    assert torch.equal(weight.scale.cpu(), scale)
    assert torch.equal(weight.data.cpu().view(torch.uint8), codes.view(torch.uint8))
    assert weight.nbytes == 67 * 204


def test_quantizing_to_int8_takes_the_nearest_code(device):
    source = (torch.randn(67, 200) * torch.logspace(-3, 3, 67)[:, None]).bfloat16()
    weight = thrud.quantize_weight(placed(source, device, gap=5), "int8")
    scale = source.float().abs().amax(1) / 127
    assert torch.equal(weight.scale.cpu(), scale)
    assert torch.equal(weight.data.cpu(), (source.float() / scale[:, None]).round().char())
    with pytest.raises(ValueError, match="format is 'nvfp4', but"):
        thrud.quantize_weight(source, "nvfp4")


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_quantizing_zeros_and_rows_that_are_not_finite(device, format):
    source = torch.ones(4, 8, dtype=torch.bfloat16)
    source[0], source[1, 3], source[2, 0] = 0, torch.nan, -torch.inf
    source = source.to(device)
    y = thrud.linear(source[3], thrud.quantize_weight(source, format))
    assert y[[0, 3]].tolist() == [0, 8]
    assert y[1:3].isnan().all()


@pytest.mark.parametrize("kind", KINDS[1:])
def test_rows_of_a_quantised_weight(device, kind):
    weight, values = make_weight(kind, 190, 96, torch.bfloat16, device)
    for rows in slice(None), slice(7, 160, 3), torch.tensor([189, 0, 5, 5]):
        torch.testing.assert_close(weight.dequantize(torch.float64, rows=rows).cpu(), values[rows])
    if kind == "fp8_blocks":  # Rows share their scales, so they cannot be taken out alone.
        return
    x = rows_of(3, 96, torch.bfloat16, device)
    for rows in slice(7, 60), slice(1, None, 3), torch.tensor([89, 0, 5, 5]):
        assert_product(thrud.linear(x, weight[rows]), x, values[rows])
    assert weight[7:].data.data_ptr() == weight.data[7].data_ptr()


# ---- Bad input -----------------------------------------------------------------------------------


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"x": [1.0]}, "x must be a tensor"),
        ({"x": ones(2, 8)}, "8 columns, but the weight has K = 16"),
        ({"x": ones(2, 16, dtype=torch.float64)}, "x has dtype"),
        ({"x": ones(2, 12), "weight": ones(4, 12)}, "multiple of 8"),
        ({"weight": None}, "weight must be a tensor"),
        ({"weight": ones(4, 16, dtype=torch.float16)}, "weight has dtype"),
        ({"weight": ones(16, 4).T}, "weight must have separate, contiguous rows"),
        ({"weight": ones(16)}, r"not \(N, K\)"),
        ({"weight": ones(4, 16).to("meta")}, "weight is on device meta"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"activation": "silu_gate", "weight": ones(5, 16)}, "N = 5, but silu_gate needs two"),
        ({"activation": "silu_gate", "residual": ones(2, 4)}, "residual has shape"),
        ({"bias": ones(5)}, "bias has shape"),
        ({"residual": ones(1, 4)}, "residual has shape"),
        ({"out": ones(1, 4).expand(2, 4)}, "out must have separate"),
    ],
)
def test_bad_arguments_are_named(changes, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        thrud.linear(**{"x": ones(2, 16), "weight": ones(4, 16)} | changes)


@pytest.mark.usefixtures("many_rows_in_torch")
@pytest.mark.parametrize("m", [2, 200])
def test_out_may_not_be_x(m):
    x = ones(m, 16)
    with pytest.raises(ValueError, match="must not overlap x"):
        thrud.linear(x, ones(16, 16), out=x)


def test_a_chain_must_read_columns_that_exist():
    with pytest.raises(ValueError, match="split is 5"):
        thrud.linear_overlapped(ones(2, 16), ones(12, 16), ones(3, 8), split=5)


@pytest.mark.usefixtures("many_rows_in_torch")
@pytest.mark.parametrize("m", [2, 200])
@pytest.mark.parametrize(("dtype", "large"), [(torch.bfloat16, 256), (torch.float16, 2048)])
def test_both_paths_round_once(device, m, dtype, large):
    """large + 1 is no number of the dtype, so rounding any two of the terms first loses the 1."""
    x, weight = torch.zeros(2, max(m, 24), 16, dtype=dtype, device=device)
    x, weight = x[:m], weight[:24]
    x[:, :2] = 1

    def result(product, **terms):
        weight[:, :2] = weight.new_tensor(product)
        shapes = {"bias": (24,), "residual": (m, 24)}
        added = {name: x.new_full(shapes[name], value) for name, value in terms.items()}
        return thrud.linear(x, weight, **added).unique().tolist()

    assert result([-large, 0], bias=1, residual=large) == [1]
    assert result([large, 1], bias=-large, residual=0) == [1]
    assert result([large, 1], bias=-large) == [1]
    assert result([large, 1], residual=-large) == [1]


def e4m3(*shape):
    return ones(*shape, dtype=torch.float8_e4m3fn)


FP8, INT8, FP4 = e4m3(200, 384), ones(200, 384, dtype=torch.int8), ones(200, 48, dtype=torch.uint8)
ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("kind", "tensors", "reason"),
    [
        ("Fp8Weight", (FP8, torch.ones(2, 3)), r"scale must be 1 or 200 values.*\(2, 3\)"),
        ("Int8Weight", (INT8, torch.ones(384)), r"scale must be 1 or 200 values.*\(384,\)"),
        ("Int8Weight", (INT8, ones(200)), "scale must be .* of float32, but is torch.bfloat16"),
        ("Int8Weight", (FP8, ONE), "data must be a matrix of torch.int8"),
        ("Fp8BlockWeight", (FP8, torch.ones(3, 2)), r"scale must be \(2, 3\), one for each 128"),
        ("Fp8BlockWeight", (FP8, torch.ones(3, 2).T), "scale must have contiguous rows"),
        ("Fp8BlockWeight", (FP8, torch.ones(200)), "scale must be a matrix"),
        ("Nvfp4Weight", (FP4, e4m3(256, 8), ONE), r"block_scales must be \(200, 6\), not padded"),
        ("SwizzledNvfp4Weight", (FP4, e4m3(200, 6), ONE), r"must be \(256, 8\), swizzled"),
        ("SwizzledNvfp4Weight", (FP4, e4m3(256, 9)[:, :8], ONE), "scales must be contiguous"),
    ],
)
def test_scales_of_the_wrong_shape_or_layout_are_named(kind, tensors, reason):
    with pytest.raises(ValueError, match=reason):
        getattr(thrud, kind)(*tensors)
