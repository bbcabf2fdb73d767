"""Reduces predictions to a few numbers a token, so that no logits need be kept."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from thrud.tools.accuracy.report import Score
from thrud.tools.accuracy.verdict import STRETCHES


class Tally:
    def __init__(self) -> None:
        self._tokens: list[Tensor] = []
        self._squares: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def add(self, exact: Tensor, rounded: Tensor, same_top: Tensor, next_token: Tensor) -> None:
        """`exact` and `rounded` are log-probabilities, [tokens, outcomes]. `next_token` has the
        one that `rounded` gives to each token that really follows."""
        # The added term sums to 0, and cancels the rounding of each row's normaliser.
        gaps = torch.where(exact.isneginf(), 0, exact - rounded)
        kl = (exact.exp() * (gaps - 1) + rounded.exp()).sum(dim=-1).clamp(min=0)
        self._tokens.append(torch.stack([x.cpu().double() for x in (kl, same_top, next_token)]))

    def add_layers(self, exact: Mapping[int, Tensor], rounded: Mapping[int, Tensor]) -> None:
        for layer, output in exact.items():
            pair = torch.stack([rounded[layer].float() - output.float(), output.float()])
            self._squares[layer] += pair.flatten(1).square().sum(dim=1).cpu()

    def score(self) -> Score:
        kl, same_top, next_token = torch.cat(self._tokens, dim=1)
        return Score(
            mean_kl=kl.mean().item(),
            p99_kl=kl.quantile(0.99).item(),
            top1_agreement=same_top.mean().item(),
            perplexity=next_token.mean().neg().exp().item(),
            stretch_kl=[stretch.sum().item() for stretch in kl.tensor_split(STRETCHES)],
            layer_errors={
                layer: (error / size).sqrt().item()
                for layer, (error, size) in self._squares.items()
            },
        )
