"""Rounds a weight to 8 bits."""

from ctypes import addressof

import torch
from torch import Tensor

from thrud._core import operators
from thrud._core.arguments import context, require_tensor
from thrud._core.device import check_device
from thrud._core.matrices import dtype_id, weight_struct
from thrud._core.native import WEIGHT_FORMATS, library, structs
from thrud._core.weights import Fp8Weight, Int8Weight

_CLASSES: dict[str, type[Fp8Weight | Int8Weight]] = {"fp8": Fp8Weight, "int8": Int8Weight}


def quantize_weight(weight: Tensor, format: str = "fp8") -> Fp8Weight | Int8Weight:
    """Rounds [N, K] to "fp8" or "int8" with a scale for each row, with no temporaries.

    A row that is not finite gets a NaN scale, and so gives NaN.
    """
    require_tensor("weight", weight)
    if format not in _CLASSES:
        raise ValueError(f"format is {format!r}, but a weight can be quantised to fp8 or int8")
    codes = weight.new_empty(weight.shape, dtype=_CLASSES[format].code_dtype)
    scale = weight.new_empty(weight.shape[:1], dtype=torch.float32)
    (_quantize_operator if operators.is_traced() else _quantize)(weight, format, codes, scale)
    return _CLASSES[format](codes, scale)


def _quantize(weight: Tensor, format: str, codes: Tensor, scale: Tensor) -> None:
    device, dtype = check_device(weight.device), dtype_id("weight", weight)
    source = weight_struct("weight", weight)
    args = structs.QuantizeArgs(
        dtype=dtype,
        weight=addressof(source),
        format=WEIGHT_FORMATS[format],
        codes=codes.data_ptr(),
        scales=scale.data_ptr(),
    )
    library().thrud_quantize(context(device), addressof(args))


_quantize_operator = operators.define("_quantize_weight", _quantize, writes=("codes", "scale"))
