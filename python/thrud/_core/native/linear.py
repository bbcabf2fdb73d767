"""The linear layer's C calls. `weight` is a thrud_weight's fields after its size."""

from ctypes import addressof, sizeof

from thrud._core.native import Fields, structs
from thrud._core.native.library import check, library

WEIGHT_FORMATS = {"fp8": 1, "nvfp4": 2}
WEIGHT_PLAIN = 0
CHAIN_WORKSPACE_BYTES = 2048

_WEIGHT_SIZE, _ARGS_SIZE = sizeof(structs.Weight), sizeof(structs.LinearArgs)
_CHAIN_SIZE = sizeof(structs.ChainArgs)

_WEIGHTED = structs.Context, structs.Weight
_QUANTIZE = structs.Record(*_WEIGHTED)
_LINEAR = structs.Record(*_WEIGHTED, structs.LinearArgs)
_OVERLAPPED = structs.Record(*_WEIGHTED, structs.LinearArgs, structs.Weight, structs.ChainArgs)
_, _WEIGHT, _ARGS, _SECOND, _CHAIN = _OVERLAPPED.offsets


def linear(context: Fields, weight: Fields, dtype: int, rows: int, arguments: Fields) -> None:
    """`arguments` are the fields of thrud_linear_args from x on."""
    record = _LINEAR.allocate()
    at = addressof(record)
    head = _ARGS_SIZE, dtype, rows, at + _WEIGHT
    _LINEAR.fill(record, 0, *context, _WEIGHT_SIZE, *weight, *head, *arguments)
    check(library().thrud_linear(at, at + _ARGS))


def linear_overlapped(
    context: Fields,
    weight: Fields,
    dtype: int,
    rows: int,
    arguments: Fields,
    split: int,
    second_weight: Fields,
    second_out: Fields,
) -> None:
    record = _OVERLAPPED.allocate()
    at = addressof(record)
    first = _WEIGHT_SIZE, *weight, _ARGS_SIZE, dtype, rows, at + _WEIGHT, *arguments
    second = _WEIGHT_SIZE, *second_weight, _CHAIN_SIZE, split, at + _SECOND, *second_out
    _OVERLAPPED.fill(record, 0, *context, *first, *second)
    check(library().thrud_linear_overlapped(at, at + _ARGS, at + _CHAIN))


def quantize_weight(context: Fields, weight: Fields, dtype: int, codes: int, scales: int) -> None:
    record = _QUANTIZE.allocate()
    _QUANTIZE.fill(record, 0, *context, _WEIGHT_SIZE, *weight)
    at = addressof(record)
    check(library().thrud_quantize_weight(at, at + _WEIGHT, dtype, codes, scales))
