"""Times one layer's prefill on fp6 beside vLLM's FlashAttention on bf16 pages, for docs/prefill.md.

Run it on a GPU, where vLLM is installed. Each time is the median of 5 rounds, taken in turns.
"""

import statistics
import time
from itertools import accumulate

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func

import thrud
from thrud.integrations.common.prefill import LayerShape, choose
from thrud.integrations.vllm.flash_attention import flash_kernels, version_for

PAGE = 64
HEADS = [(32, 8, 128), (24, 4, 256)]
# Requests, and the chunk and the context of each.
STEPS = [
    (1, 16384, 16384),
    (1, 16384, 32768),
    (1, 2048, 2048),
    (1, 2048, 32768),
    (1, 512, 32768),
    (8, 2048, 2048),
    (1, 8192, 131072),
]


def microseconds(calls):
    def once(call):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # The timed calls then queue behind it, as a layer's do.
        start.record()
        call()
        call()
        end.record()
        end.synchronize()
        return 500 * start.elapsed_time(end)

    rounds = [[once(call) for call in calls] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure(route, version, requests, rows, length):
    shape = route.shape
    heads, gpu = (shape.kv_heads, shape.head_dim), {"device": "cuda", "dtype": torch.bfloat16}
    pages = requests * length // PAGE
    stock = torch.randn(pages, shape.kv_heads, PAGE, 2 * shape.head_dim, **gpu)
    k, v = stock.transpose(1, 2).chunk(2, dim=-1)
    cache = thrud.PagedCache(pages, PAGE, *heads, device="cuda")
    cache.append(k.flatten(0, 1), v.flatten(0, 1), torch.arange(pages * PAGE, device="cuda"))
    table = torch.randperm(pages, device="cuda").int().view(requests, -1)
    lengths = table.new_full([requests], length)
    starts = table.new_tensor(list(accumulate([rows] * requests, initial=0)))
    q = torch.randn(requests * rows, shape.q_heads, shape.head_dim, **gpu)
    out, slab = torch.empty_like(q), torch.empty(2, length, *heads, **gpu)
    plan = route.plan([rows] * requests, [length] * requests, table, lengths, starts)
    span = table.new_tensor([[0, 0, 0, length]])
    paged = {"seqused_k": lengths, "block_table": table, "causal": True, "fa_version": version}
    flash, dense, own, expand = microseconds(
        [
            lambda: flash_attn_varlen_func(q, k, v, rows, starts, length, out=out, **paged),
            lambda: route.attend(plan, q, cache, out),
            lambda: thrud.attention(q, cache, table, lengths, out=out),
            lambda: cache.expand(table, span, *slab),
        ]
    )
    started = time.perf_counter()
    for _ in range(4):
        route.attend(plan, q, cache, out)
    host = (time.perf_counter() - started) / 4 * 1e6
    moved = slab.nbytes + cache.nbytes / requests
    print(
        f"  {requests} x {rows} of {length}: FlashAttention {flash:.0f} us; "
        f"the route {dense / flash:.3f} times that, Thrud's kernel {own / flash:.3f}; "
        f"expanding {expand:.0f} us, {moved / expand / 1e6:.2f} TB/s; host {host:.0f} us"
    )


def main():
    version = version_for(torch.cuda.get_device_capability())
    for heads in HEADS:
        device = torch.device("cuda", torch.cuda.current_device())
        shape = LayerShape("fp6", torch.bfloat16, device, *heads, PAGE, heads[2] ** -0.5)
        kernels = flash_kernels(version, shape.format)
        started = time.perf_counter()
        chosen, reason = choose(shape, kernels, "auto")
        print(f"{heads}: {reason} (chosen in {time.perf_counter() - started:.2f} s)")
        print("  fewest scores in a step:", chosen and chosen.min_scores)
        forced = choose(shape, kernels, "dense").route
        for step in STEPS:
            measure(forced, version, *step)


if __name__ == "__main__":
    main()
