"""Linear layers for a few rows, where the time goes to reading the weight."""

from ctypes import addressof

import torch
from torch import Tensor

from thrud._core import linear_table, operators
from thrud._core.arguments import address_of, context, require_tensor
from thrud._core.device import Device, check_device
from thrud._core.linear_in_torch import run_gated_in_torch, run_in_torch
from thrud._core.linear_table import PLAIN_FORMATS, TORCH, LinearPlan
from thrud._core.matrices import (
    check_like,
    dtype_id,
    input_rows,
    output_rows,
    place,
    refuse,
    weight_struct,
)
from thrud._core.native import (
    ACTIVATION_SILU_GATE,
    CHAIN_WORKSPACE_BYTES,
    DTYPE_FP32,
    Struct,
    UnsupportedError,
    library,
    structs,
)
from thrud._core.operators import is_traced, prepare_out
from thrud._core.scalars import flag, int32
from thrud._core.weights import Weight, operands


def _new_output(x: Tensor, weight: Tensor, gated: bool = False) -> Tensor:
    shape = [*x.shape]
    n = weight.shape[0] if weight.dim() else 0  # The call refuses a weight that is no matrix.
    shape[-1] = n // 2 if gated else n
    return x.new_empty(*shape)  # torch parses loose sizes quicker than a tuple of them.


def _check_input(x: Tensor) -> None:
    require_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x has shape (), not (..., K)")


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    *,
    activation: str | None = None,
    constant: bool = False,
    row_invariant: bool = False,
) -> Tensor:
    """x @ weight.T + bias + residual, on the current stream. No gradients.

    Each call runs Thrud's kernel or PyTorch's, as `linear_plan` says. So does compiled code.

    Args:
        x: [..., K]; bfloat16 or float16, or float32 on the CPU. K is a multiple of 8.
        weight: [N, K] of x's dtype, or quantised. It is read as stored, and its rows may have gaps.
        bias: [N].
        residual: [..., N].
        out: Where to write the result. It may be the residual, and must overlap no other input.
        activation: "silu_gate" gives silu(y[..., :N/2]) * y[..., N/2:], where y includes the bias.
            The result and the residual are then [..., N/2].
        constant: A promise that no work still queued on the GPU writes the weight, which may then
            be read before the previous kernel ends.
        row_invariant: Makes a row's bits independent of the other rows and of their number.
    """
    _check_input(x)
    stored = operands(weight)
    if activation not in (None, "silu_gate"):
        raise ValueError(f"activation is {activation!r}, but must be 'silu_gate' or None")
    gated = activation is not None
    if out is None:
        out = _new_output(x, stored[0], gated)
    else:
        prepare_out(out)
    flags = flag("constant", constant), flag("row_invariant", row_invariant), gated
    (_linear_operator if is_traced() else run_linear)(x, out, *stored, bias, residual, *flags)
    return out


def run_linear(
    x: Tensor,
    out: Tensor,
    values: Tensor,
    format: str = "plain",
    scale: Tensor | None = None,
    block_scales: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    constant: bool = False,
    row_invariant: bool = False,
    gated: bool = False,
    *,
    plan: LinearPlan | None = None,
) -> None:
    """Chooses its kernel each time it runs. `plan`, for tuning and tests, overrides the table."""
    dtype = _checked_dtype(x, "weight", values, format)
    weight = weight_struct("weight", values, format, scale, block_scales)
    weight.constant = constant
    if gated and weight.n % 2:
        raise ValueError(f"the weight has N = {weight.n}, but silu_gate needs two equal halves")
    *leading, _ = x.shape
    shape = *leading, weight.n // 2 if gated else weight.n
    check_like("out", out, x, shape)
    out_rows = output_rows(out)
    if bias is not None:
        check_like("bias", bias, x, (weight.n,))
        address_of("bias", bias)
        bias = bias.contiguous()
    if residual is not None:
        check_like("residual", residual, x, shape)
        residual = out_rows if residual is out else input_rows("residual", residual)
    x = input_rows("x", x)

    args = _linear_args(x, out_rows, dtype, weight)
    if bias is not None:
        args.bias = bias.data_ptr()
    if residual is not None:
        args.residual, args.residual_stride = place("residual", residual)
    plan = plan or _plan(x, format, weight, args)
    if row_invariant:
        args.row_invariant = True
    elif plan.kernel == TORCH:
        run = run_gated_in_torch if gated else run_in_torch
        return run(x, values, bias, residual, out_rows)
    if gated:
        args.activation = ACTIVATION_SILU_GATE
    if any(plan.settings):
        args.blocks, args.tile_rows, args.tile_depth, args.stages = plan.settings
    library().thrud_linear(context(x.device), addressof(args))
    return None


_linear_operator = operators.define("_linear", run_linear, writes=("out",))


def _checked_dtype(x: Tensor, name: str, values: Tensor, format: str = "plain") -> int:
    """The id of x's dtype, once x and a weight are known to go together."""
    dtype = dtype_id("x", x)
    if dtype == DTYPE_FP32 and x.is_cuda:  # C refuses it too, but PyTorch would not.
        raise UnsupportedError("x has dtype float32, but on CUDA it must be bfloat16 or float16")
    if values.device != x.device or (format == "plain" and values.dtype is not x.dtype):
        refuse(name, values, x)
    return dtype


def _linear_args(x: Tensor, out: Tensor, dtype: int, weight: Struct) -> Struct:
    """The arguments of x @ weight.T alone. x and out are matrices."""
    rows, k = x.shape
    if k != weight.k:
        raise ValueError(f"x has {k} columns, but the weight has K = {weight.k}")
    args = structs.LinearArgs(dtype=dtype, rows=rows, weight=addressof(weight))
    args.x, args.x_stride = place("x", x)
    args.out, args.out_stride = place("out", out)
    return args


def _plan(x: Tensor, format: str, weight: Struct, args: Struct) -> LinearPlan:
    if format == "plain":
        format = PLAIN_FORMATS[x.dtype]
        strides = 2 * (weight.row_stride | args.x_stride)
        if x.is_cuda and ((weight.data or 0) | (args.x or 0) | strides) % 16:
            return LinearPlan(TORCH)  # The kernel would copy such rows byte by byte.
    shape = weight.n, weight.k, args.residual is not None, args.rows
    return linear_table.choose(x.device, format, *shape, bool(weight.constant))


def linear_overlapped(
    x: Tensor, weight: Tensor, second_weight: Tensor, *, split: int, constant: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns y = x @ weight.T, and y[..., split : split + K2] @ second_weight.T.

    For up to 16 rows on a GPU this is one launch, in which the weight's rows from `split` on, which
    should be few, and second_weight [N2, K2] run beside the rows before it.
    """
    _check_input(x)
    require_tensor("weight", weight)
    require_tensor("second_weight", second_weight)
    y, z = _new_output(x, weight), _new_output(x, second_weight)
    run = _overlapped_operator if is_traced() else _run_overlapped
    run(x, weight, second_weight, split, y, z, flag("constant", constant))
    return y, z


def _run_overlapped(
    x: Tensor, weight: Tensor, second: Tensor, split: int, y: Tensor, z: Tensor, constant: bool
) -> None:
    dtype = _checked_dtype(x, "weight", weight)
    _checked_dtype(x, "second_weight", second)
    weights = weight_struct("weight", weight), weight_struct("second_weight", second)
    weights[0].constant = weights[1].constant = constant
    x, y, z = input_rows("x", x), output_rows(y), output_rows(z)
    args = _linear_args(x, y, dtype, weights[0])
    n, width = weights[0].n, weights[1].k
    if not 0 <= int32("split", split) <= n - width:  # C refuses it too, but PyTorch would not.
        raise ValueError(
            f"split is {split}, but second_weight reads {width} columns from there "
            f"and weight gives {n}"
        )
    if not _plan(x, "plain", weights[0], args).wins:
        run_in_torch(x, weight, None, None, y)
        return run_in_torch(y[:, split : split + width], second, None, None, z)
    chain = structs.ChainArgs(split=split, weight=addressof(weights[1]), out=z.data_ptr())
    workspace = x.new_empty(CHAIN_WORKSPACE_BYTES, dtype=torch.uint8)
    where = context(x.device, workspace.data_ptr(), workspace.nbytes)
    library().thrud_linear_overlapped(where, addressof(args), addressof(chain))
    return None


_overlapped_operator = operators.define("_linear_overlapped", _run_overlapped, writes=("y", "z"))


def linear_plan(
    n: int,
    k: int,
    *,
    rows: int,
    device: Device,
    dtype: torch.dtype = torch.bfloat16,
    residual: bool = False,
    constant: bool = False,
) -> LinearPlan:
    """What `linear` runs for `rows` rows and an aligned [n, k] weight of this dtype.

    Its `wins` says whether that is Thrud's kernel, and `measured` whether a table chose it.
    """
    device = check_device(device)
    n, k, rows = int32("n", n), int32("k", k), int32("rows", rows)
    if min(n, k, rows) < 0:
        raise ValueError(f"n, k and rows must not be negative, but are {n}, {k} and {rows}")
    residual, constant = flag("residual", residual), flag("constant", constant)
    if dtype not in PLAIN_FORMATS:
        raise ValueError(f"dtype is {dtype}, not bfloat16, float16 or float32")
    if k % 8 or (device.type == "cuda" and dtype == torch.float32):
        return LinearPlan(TORCH)
    return linear_table.choose(device, PLAIN_FORMATS[dtype], n, k, residual, rows, constant)
