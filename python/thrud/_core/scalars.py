"""Checks the types of flags and numbers, which Python and ctypes would convert in silence."""

import numbers
import operator
from typing import Any

INT32_MAX = 2**31 - 1


def flag(name: str, value: Any) -> bool:
    """Takes 0, 1 and NumPy's bools too, but not the truth of None, of text or of a list."""
    if value is True or value is False:
        return value
    if getattr(value, "ndim", 0) == 0 and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r:.40}")


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def int32(name: str, value: Any) -> int:
    number = integer(name, value.item() if getattr(value, "ndim", None) == 0 else value)
    if abs(number) > INT32_MAX:
        raise ValueError(f"{name} is {number}, which does not fit 32 bits")
    return number


def value_dim(head_dim: Any, v_head_dim: Any) -> int:
    """None and 0 both mean `head_dim`."""
    given = 0 if v_head_dim is None else int32("v_head_dim", v_head_dim)
    return given or int32("head_dim", head_dim)


def real(name: str, value: Any) -> float:
    """Takes an int, or a tensor of one element, too."""
    if type(value) is float:
        return value
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        return float(value)
    except (OverflowError, RuntimeError, ValueError) as error:
        raise ValueError(f"{name} must be one float: {error}") from None
