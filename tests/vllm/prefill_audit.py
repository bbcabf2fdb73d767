"""Watches the dense route inside an engine. It runs in a child process: see `in_vllm`."""

from collections import defaultdict
from unittest import mock

import engines
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class LargestAllocation(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        self.bytes = max(self.bytes, result.nbytes)
        return result


def generate(model, **options):
    """The run; each layer's largest difference from Thrud's kernel; and the share of the route's
    memory that each layer took while vLLM measured."""
    from thrud.integrations.vllm.layer import ThrudImpl

    differences, shares, forward = defaultdict(float), [], ThrudImpl.forward

    def audited(impl, layer, query, key, value, kv_cache, attn_metadata, output, **rest):
        arguments = layer, query, key, value, kv_cache, attn_metadata
        if attn_metadata is None and impl.route:
            with LargestAllocation() as largest:
                forward(impl, *arguments, output, **rest)
            shares.append(largest.bytes / impl.route.most_bytes)
            return output
        with mock.patch.object(impl, "attend_by", wraps=impl.attend_by) as route:
            forward(impl, *arguments, output, **rest)
        if route.called:
            with mock.patch.object(impl, "route", None):  # It reads the lengths on the device.
                right = forward(impl, *arguments, torch.empty_like(output), **rest).float()
            difference = ((output - right).norm() / right.norm()).nan_to_num(1).item()
            differences[layer.layer_name] = max(differences[layer.layer_name], difference)
        return output

    with mock.patch.object(ThrudImpl, "forward", audited):
        return engines.generate(model, **options), dict(differences), shares
