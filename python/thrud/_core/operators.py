"""Makes our calls into private torch operators, through which torch.compile and make_fx see them.

Each writes its outputs in place. Eager code calls the function itself, which takes less host time.
"""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch._C import _increment_version, _is_tracing
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from thrud._core.pages import Pages

Parameters = ParamSpec("Parameters")

_LIBRARY = torch.library.Library("thrud", "FRAGMENT")


def is_traced() -> bool:
    """Whether torch is recording operators, and so would miss a call made straight to C."""
    return is_dynamo_compiling() or is_in_torch_dispatch_mode() or _is_tracing()


def define(
    name: str, function: Callable[Parameters, None], writes: tuple[str, ...], unused: int = 0
) -> Callable[Parameters, None]:
    """Registers thrud::name, and returns it in a form that takes the function's own arguments.

    The schema comes from the function's annotations, without its keyword-only parameters. A first
    parameter `pages` stands for the fields of `Pages`. Each argument costs time in the
    dispatcher, so the last `unused` can be left out, and keep their defaults.
    """
    signature = inspect.signature(function, eval_str=True)
    # Without defaults, because Inductor would pass those by name, which takes five times as long.
    parameters = [
        parameter.replace(default=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.kind is not parameter.KEYWORD_ONLY
    ]
    del parameters[len(parameters) - unused :]
    passed = len(parameters) - 1
    on_pages = parameters[0].name == "pages"
    run: Callable[..., None] = function
    fields = len(Pages._fields)

    def run_on_pages(*arguments: Any) -> None:
        run(arguments[:fields], *arguments[fields:])

    def prototype() -> None: ...

    if on_pages:
        parameters[:1] = inspect.signature(Pages).parameters.values()
    vars(prototype)["__signature__"] = signature.replace(parameters=parameters)
    schema = torch.library.infer_schema(prototype, mutates_args=writes, op_name=name)
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, run_on_pages if on_pages else function, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # `call` turns it off anyway.
    torch.library.register_fake(f"thrud::{name}", lambda *arguments: None, lib=_LIBRARY)
    operator = getattr(torch.ops.thrud, name).default

    def call(first: Any, *others: Any) -> None:
        with torch.no_grad():
            operator(*(first if on_pages else (first,)), *others[:passed])

    return call  # type: ignore[return-value]


def prepare_out(out: Tensor) -> None:
    """Treats a caller's `out` as torch's operators do, so that autograd cannot use stale values."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires a gradient, and Thrud computes none: use torch.no_grad()")
    if not is_dynamo_compiling():
        _increment_version((out,))
