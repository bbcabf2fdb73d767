"""thrud.linear among other kernels: dependent launches, graphs and torch.compile."""

import pytest
import torch
from linear_harness import KINDS, assert_product, make_weight, run_kernel

import thrud
from thrud._core import linear as linear_module


def replayed(step):
    """Captures a graph. Its launches follow each other as closely as the GPU allows."""
    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@pytest.mark.cuda
def test_a_weight_written_just_before_the_call():
    # Thrud's own kernel writes it, since that lets the next one start long before it has done.
    source, _ = make_weight("plain", 4096, 2048, torch.bfloat16, "cuda")
    seed, x = (torch.randn(shape).to("cuda", torch.bfloat16) for shape in ((16, 2048), (4, 4096)))
    weight = source.new_zeros(16, 4096)

    def step():
        run_kernel(seed, source, out=weight)
        return run_kernel(x, weight, out=x.new_empty(4, 16))

    graph, y = replayed(step)
    for _ in range(20):
        seed.normal_()
        graph.replay()
        assert_product(y, x, weight.cpu().double())


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_a_chain_of_constant_weights_waits_for_its_inputs(kind):
    weights = [make_weight(kind, 1024, 1024, torch.bfloat16, "cuda")[0] for _ in range(6)]
    x = torch.randn(5, 1024).to("cuda", torch.bfloat16)

    def step(constant=True):
        y = x
        for weight in weights:
            y = run_kernel(y, weight, residual=y, out=torch.empty_like(y), constant=constant)
            if not constant:
                torch.cuda.synchronize()
        return y

    graph, y = replayed(step)
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert torch.equal(y, step(constant=False))


@pytest.mark.cuda
def test_overlapped_projections_replay():
    weight, _ = make_weight("plain", 1168, 1168, torch.float16, "cuda")
    second, values = make_weight("plain", 1536, 128, torch.float16, "cuda")
    x = torch.randn(8, 1168).to("cuda", torch.float16)

    def step():
        y = x
        for _ in range(4):
            y, z = thrud.linear_overlapped(y, weight, second, split=1024, constant=True)
        return y, z

    graph, (y, z) = replayed(step)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert_product(z, y[:, 1024:1152], values)
        assert torch.equal(y, step()[0])


@pytest.mark.usefixtures("many_rows_in_torch")
def test_compiled_code_chooses_its_kernel_as_it_runs(device, monkeypatch):
    plain, _ = make_weight("plain", 2048, 512, torch.bfloat16, device)
    head, _ = make_weight("fp8", 40, 2048, torch.bfloat16, device)
    second, _ = make_weight("plain", 24, 16, torch.bfloat16, device)

    def model(x):
        y, z = thrud.linear_overlapped(x, plain, second, split=2000)
        return thrud.linear(
            thrud.linear(x, plain, residual=y), thrud.Fp8Weight(head.data, head.scale)
        ), z

    graphs, in_torch = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    run_in_torch = linear_module.run_in_torch
    monkeypatch.setattr(
        linear_module,
        "run_in_torch",
        lambda x, *rest: [in_torch.append(len(x)), run_in_torch(x, *rest)][1],
    )
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for m in 3, 300:
        x = torch.randn(m, 512).to(device, torch.bfloat16)
        results = compiled(x)
        assert set(in_torch) == ({300} if m == 300 else set())
        assert all(map(torch.equal, results, model(x)))
    assert len(graphs) == 1
