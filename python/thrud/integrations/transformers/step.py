"""Thrud's mask function, whose result transformers hands to the attention of each layer."""

from functools import cached_property
from typing import Any, NoReturn

import torch
from transformers import masking_utils

from thrud import UnsupportedError
from thrud.integrations.transformers.layout import Change, Layout, Plan, plan_step
from thrud.integrations.transformers.spans import Spans, check_chunks, find_spans


class NotATensorError(UnsupportedError, AttributeError):
    """A model used one of Thrud's stand-ins as a tensor. `hasattr` takes this for a no."""


class Step:
    """The padding and window of one forward call.

    A cache that grows reads them on the host. A static cache reads only `past` and `is_real`, whose
    shapes stay the same from token to token, so that one compiled graph serves every length.
    """

    ndim = 4  # To transformers, a mask of four axes is ready, and passes from model to model.

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._mask: torch.Tensor | None = arguments.get("attention_mask")
        self.rows: int = arguments["batch_size"]
        self.tokens: int = arguments["q_length"]
        self.window: int | None = arguments.get("local_size")
        # transformers names a chunk as it does a window, which bounds what a token sees alike.
        kinds = getattr(arguments.get("config"), "layer_types", None) or ()
        self.chunk = self.window if "chunked_attention" in kinds else None
        self.may_have_padding = self._mask is not None
        self.spans: Spans | None = None  # If some tokens see later ones.
        self.alibi_slopes: torch.Tensor | None = None
        self.static_plans: dict[tuple[bool, torch.device], Plan] = {}
        self._changes: dict[tuple[Layout, bool, torch.device], Change] = {}
        self._counts: tuple[torch.Tensor, torch.Tensor] | None = None
        self._stock_mask: torch.Tensor | None = None

    def __getitem__(self, index: Any) -> "Step":
        """Gemma 4's last layers take only the last queries, which attention can count."""
        whole = slice(None)
        if index != (whole, whole, slice(index[2].start, None), whole):
            raise UnsupportedError("the model cuts its attention mask, which Thrud does not build")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise NotATensorError(
            f"the model works on its attention mask (.{name}), which Thrud does not build"
        )

    @cached_property
    def columns(self) -> int:
        """Cached and new tokens together, padding included."""
        return int(self._arguments["q_offset"]) + self.tokens

    @cached_property
    def real(self) -> tuple[bytes, ...]:
        """As `Layout.real`, after this step."""
        if self._mask is None:
            return (b"\1" * self.columns,) * self.rows
        self.check_mask(allow_longer=True)
        return tuple(row.tobytes() for row in self._mask[:, : self.columns].bool().cpu().numpy())

    def check_mask(self, *, allow_longer: bool) -> None:
        if self._mask is None:
            return
        shape, needed = list(self._mask.shape), [self.rows, self.columns]
        if shape != needed and not (allow_longer and shape[0] == self.rows and shape > needed):
            raise ValueError(
                f"attention_mask has shape {shape}, but {self.columns - self.tokens} cached and "
                f"{self.tokens} new tokens need {needed}"
            )

    def change(self, before: Layout, *, may_drop: bool, device: torch.device) -> Change:
        key = (before, may_drop, device)
        change = self._changes.get(key)
        if change is None:
            change = self._changes[key] = plan_step(
                before,
                self.real,
                window=self.window,
                chunk=self.chunk,
                may_drop=may_drop,
                device=device,
            )
        return change

    def counts(self) -> tuple[torch.Tensor, torch.Tensor]:
        """On the device: each row's real tokens so far, and which of its new ones are real."""
        if self._counts is None:
            first, device, mask = self._arguments["q_offset"], self._arguments["device"], self._mask
            if mask is None:
                is_real = torch.ones(self.rows, self.tokens, dtype=torch.bool, device=device)
                self._counts = is_real.new_zeros(self.rows, dtype=torch.int64) + first, is_real
            else:
                width = mask.shape[1]
                past = (mask & (torch.arange(width, device=device) < first)).sum(1)
                new = torch.arange(self.tokens, device=device) + first
                self._counts = past, mask[:, new.clamp(max=width - 1)] & (new < width)
        return self._counts

    def stock_mask(self, *, may_skip: bool) -> torch.Tensor | None:
        """What transformers builds for SDPA, for the layers that Thrud does not serve."""
        if self._stock_mask is None:
            skip = may_skip and self._arguments["allow_is_causal_skip"]
            arguments = {**self._arguments, "allow_is_causal_skip": skip}
            self._stock_mask = masking_utils.sdpa_mask(**arguments)
        return self._stock_mask


class AlibiStep(Step):
    """Falcon makes its ALiBi part of the mask, by `masked_fill(bias, mask < -1, minimum)`.

    This step comes through that line as it was, and has the slopes in place of the bias.
    """

    dtype = torch.float32

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        from transformers.models.falcon.modeling_falcon import build_alibi_tensor

        config = arguments["config"]
        heads, two_tokens = config.num_attention_heads, torch.ones(1, 2, device=arguments["device"])
        slopes = build_alibi_tensor(two_tokens, heads, torch.float32)[:, 0, 1]
        self.alibi_slopes = slopes * (config.hidden_size // heads) ** -0.5

    def __lt__(self, threshold: float) -> "AlibiStep":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return args[1] if function is torch.masked_fill else NotImplemented


def _new_step(arguments: dict[str, Any]) -> Step:
    config: Any = arguments.get("config")
    has_alibi = getattr(config, "alibi", False) and config.model_type == "falcon"
    return AlibiStep(arguments) if has_alibi else Step(arguments)


def describe_step(*, with_stock_mask: bool = False, **arguments: Any) -> Step:
    """Stands where transformers would build a mask, and takes the same arguments."""
    if isinstance(ready := arguments.get("attention_mask"), Step):
        return ready  # With a static cache, generate() describes the step before the model does.
    arguments = {"q_offset": 0, "kv_offset": 0, "allow_is_causal_skip": False, **arguments}
    if isinstance(arguments["q_offset"], torch.Tensor):
        arguments["q_offset"] = arguments["q_offset"].clone()  # The cache advances it in place.
        # transformers clears the flag for every single token, and no token can see past itself.
        plain = arguments["allow_is_causal_skip"] or arguments["q_length"] == 1
        step = _new_step(arguments) if plain else _describe_on_host(arguments)
        step.counts()  # Now, since generate() calls this outside the graph, where masks may grow.
    else:
        step = _describe_on_host(arguments)
    if with_stock_mask and step.tokens == 1:
        step.stock_mask(may_skip=True)  # For the same reason.
    return step


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="Thrud compiles whole only on a static cache, and without bidirectional spans"
)
def _describe_on_host(arguments: dict[str, Any]) -> Step:
    step = _new_step(arguments)
    step.check_mask(allow_longer=arguments["kv_offset"] + arguments["kv_length"] > step.columns)
    # transformers clears this flag whenever something was laid over the causal pattern.
    if arguments["allow_is_causal_skip"]:
        return step
    if step.chunk is None:
        step.window, step.spans = find_spans(arguments, step.real)
    else:
        check_chunks(arguments, step.real, step.chunk)
    return step
