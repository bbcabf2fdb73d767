"""Checks every attention call of a non-causal drafter, since a wrong draft never shows in a reply.

The copies below are tensor operations, so they are captured in graphs and replayed with them.
"""

from collections import defaultdict

import engines
import torch

STEP_FIELDS = "page_table", "seq_lens", "q_starts"


class Witness:
    """One layer's latest call, and the keys and values that it was given, unrounded."""

    def __init__(self):
        self.python_calls = 0
        self.copies = {}
        self.written = None

    def see_write(self, k, v, memory, slots):
        if self.written is None:  # The last row takes slot -1.
            self.written = k.new_zeros(2, len(memory) * memory.shape[2] + 1, *k.shape[1:])
        self.written[0][slots], self.written[1][slots] = k[: len(slots)], v[: len(slots)]

    def see_call(self, q, out, step):
        self.python_calls += 1
        for name, tensor in {
            "q": q,
            "out": out,
            **{x: getattr(step, x) for x in STEP_FIELDS},
        }.items():
            if name not in self.copies:
                self.copies[name] = tensor.new_zeros(1024, *tensor.shape[1:])
            self.copies[name].zero_()[: len(tensor)] = tensor

    def errors(self, layer):
        """For each request: against what the cache holds, and against what it was given."""
        cache = layer.impl.cache.view(layer.kv_cache)
        q, out, page_table, seq_lens, q_starts = self.copies.values()
        for request in seq_lens.nonzero()[:, 0].tolist():
            positions = torch.arange(seq_lens[request].item(), device=q.device)
            pages = page_table[request, positions // cache.page_size]
            slots = pages * cache.page_size + positions % cache.page_size
            rows = slice(*q_starts[request : request + 2].tolist())
            yield [
                _distance(out[rows], _attend_to_all(q[rows], *keys_and_values))
                for keys_and_values in (cache.read(slots), self.written[:, slots])
            ]


def _attend_to_all(q, k, v):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q.double(), k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", logits.softmax(dim=-1), v)


def _distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def _watch():
    from thrud.integrations.vllm.layer import ThrudImpl

    witnesses = defaultdict(Witness)
    update, forward = ThrudImpl.do_kv_cache_update, ThrudImpl.forward

    def watched_update(impl, layer, k, v, memory, slots):
        update(impl, layer, k, v, memory, slots)
        if layer.is_draft_layer:
            witnesses[layer].see_write(k, v, memory, slots)

    def watched_forward(impl, layer, q, k, v, memory, step, output, **options):
        forward(impl, layer, q, k, v, memory, step, output, **options)
        if layer.is_draft_layer and step is not None:
            witnesses[layer].see_call(q, output, step)

    ThrudImpl.do_kv_cache_update, ThrudImpl.forward = watched_update, watched_forward
    return witnesses


def generate(model, **options):
    """Returns the run, each drafter layer's errors, and how many calls no graph replayed."""
    witnesses = _watch()
    with engines.running(model, **options) as llm:
        (worker,) = llm.collective_rpc(lambda worker: worker)
        sample, errors = worker.sample_tokens, defaultdict(list)

        @torch.inference_mode()
        def sample_and_check(*args):
            for witness in witnesses.values():  # Nothing is drafted in the middle of a prompt.
                witness.copies["seq_lens"].zero_()
            output = sample(*args)
            for layer, witness in witnesses.items():
                errors[layer.layer_name, layer.impl.cache.format] += witness.errors(layer)
            return output

        worker.sample_tokens = sample_and_check
        before = sum(witness.python_calls for witness in witnesses.values())
        # vLLM's random rejection sampling does not run in Triton's interpreter.
        run = engines.exercise(llm, temperature=1 if engines.ON_GPU else 0)
        eager = sum(witness.python_calls for witness in witnesses.values()) - before
        return run, dict(errors), eager
