"""Passes the dense route's calls through vLLM's FlashAttention-4, for a GPU that is not here.

The tensors are fake, so vLLM's own code checks the arguments and picks a kernel, but launches
nothing. Where the CUTLASS DSL is installed, it also compiles each kernel.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode

from thrud.integrations.common.prefill import LayerShape, choose
from thrud.integrations.common.prefill import choice as trial
from thrud.integrations.vllm import flash_attention

SM_COUNTS = {100: 148, 110: 20}
META = {"dtype": torch.bfloat16, "device": "meta"}

# Each is the rows and the lengths of a step's requests.
STEPS = [
    ([32], [32]),
    ([1, 4, 100, 300], [900, 70, 100, 5000]),
    ([2048], [32768]),
    ([16384], [200_000]),
    ([40] * 400, [40] * 400),
]


class WithoutCompiler(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the CUTLASS DSL and for the kernels that are written in it."""

    CUTE = "vllm.vllm_flash_attn.cute."
    KEPT = ("interface", "config", "cute_dsl_utils", "fa_logging", "testing")

    def find_spec(self, name, path, target=None):
        kernel = name.startswith(self.CUTE) and name.removeprefix(self.CUTE) not in self.KEPT
        if kernel or name.split(".")[0] in ("cutlass", "quack"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = mock.MagicMock(name=spec.name, __name__=spec.name)
        module._get_disable_2cta_default.return_value = False
        module._get_disable_s_ping_pong_default.return_value = False
        module._get_sm100_backend_override.return_value = None
        module.get_jit_cache = lambda name: {}
        module.hash_callable = lambda function: True
        return module

    def exec_module(self, module):
        pass


def load(capability, compile_them):
    os.environ["FLASH_ATTENTION_ARCH"] = f"sm_{capability}"
    os.environ["CUTE_DSL_ARCH"] = f"sm_{capability}a"
    os.environ["FLASH_ATTENTION_NUM_SMS"] = str(SM_COUNTS[capability])
    if not compile_them:
        sys.meta_path.insert(0, WithoutCompiler())
    for extension in "_vllm_fa2_C", "_vllm_fa3_C":  # They need a GPU's driver.
        sys.modules[f"vllm.vllm_flash_attn.{extension}"] = mock.Mock()
    from vllm.vllm_flash_attn.cute import interface

    return interface


def kernels_of(capability, layers):
    """For each layer, the kernels that start-up compiles, and those that only later steps need."""
    compile_them = importlib.util.find_spec("cutlass") is not None
    interface = load(capability, compile_them)
    version = flash_attention.version_for(divmod(capability, 10))
    gpu = mock.Mock(is_device_capability_family=lambda family: family == capability)
    results = []
    for format, heads, options in layers:
        shape = LayerShape(format, torch.bfloat16, torch.device("cpu"), *heads, 64, 0.1, **options)
        kernel = flash_attention.flash_kernels(version, format)[0]
        needed = []

        def on_fake_tensors(shape, sequences, *tensors, kernel=kernel, needed=needed):
            def fake(x):
                if not torch.is_tensor(x):
                    return x
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

            def needs_compile(cache, key):
                needed.append(key)
                return compile_them and key not in cache

            with (
                FakeTensorMode(),
                mock.patch("vllm.platforms.current_platform", gpu),
                mock.patch.object(interface, "_needs_compile", needs_compile),
            ):
                _, lse = kernel.attend(
                    shape, sequences._make(map(fake, sequences)), *map(fake, tensors)
                )
            assert lse.shape == tensors[0].shape[:2]
            return tensors[-1], torch.zeros(lse.shape)

        # Nothing is computed, so there is no result to hold the kernel to.
        with mock.patch.object(trial, "_difference", return_value=torch.zeros(())):
            route = choose(shape, [kernel._replace(attend=on_fake_tensors)], "dense").route
        at_start = set(needed)
        for rows, lengths in STEPS:
            run_dense_calls(route, rows, lengths)
        results.append((kernel.name, len(at_start), len(set(needed) - at_start)))
    return results


def run_dense_calls(route, rows, lengths):
    shape = route.shape
    table = torch.zeros(len(rows), -(-max(lengths) // shape.page_size), dtype=torch.int32)
    plan = route.plan(rows, lengths, table, torch.tensor(lengths, dtype=torch.int32), None)
    for span, calls in plan.dense:
        q = torch.empty(span.stop - span.start, shape.q_heads, shape.head_dim, **META)
        for sequences, spans in calls:
            tokens = (5000, shape.page_size) if spans is None else (sum(sequences.key_counts),)
            k = torch.empty(*tokens, shape.kv_heads, shape.head_dim, **META)
            route.kernel.attend(shape, sequences, q, k, k, q)
