"""Wrote `stored/`, with Thrud 0.1.0 installed. It uses that release's private modules."""

import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch
from thrud.bench.serve import Result
from user_program import TOKEN_BYTES, numbers, small_model

import thrud
from thrud.cli.bench_serve import _save
from thrud.integrations import calibration_file, draft_vocab_file
from thrud.integrations.transformers.calibration import identify
from thrud.integrations.transformers.model import fit_layers

STORED = Path(__file__).with_name("stored")


def page(format, head_dim):
    """One page's bytes, and a projection of the keys and values that they stand for."""
    k, v = numbers(2, 16, 1, head_dim)
    k = k * (1 + 8 * numbers(head_dim).abs()) + 2
    fitted = thrud.Calibration.fit(v, k) if thrud.is_packed(format) else None
    cache = thrud.PagedCache(1, 16, 1, head_dim, format=format, device="cpu", calibration=fitted)
    cache.append(k, v, torch.arange(16))
    projection = torch.stack(cache.read(torch.arange(16))) @ numbers(head_dim, 2)
    tensors = {"data": cache.data, "projection": projection}
    return tensors | ({"offset": fitted.offset, "gain": fitted.gain} if fitted else {})


def run(line, out):
    words = [*line.split(), STORED / out, "--device", "cpu"]
    subprocess.run([sys.executable, "-m", "thrud", *words], check=True)


assert thrud.__version__ == "0.1.0"
pages = {
    f"{format}.{head_dim}.{name}": tensor
    for format in TOKEN_BYTES
    for head_dim in ((64, 128, 256) if thrud.is_packed(format) else (64,))
    for name, tensor in page(format, head_dim).items()
}
safetensors.torch.save_file(pages, STORED / "pages.safetensors")
model = small_model()
layers = fit_layers(model, None, None)
calibration_file.write(STORED / "calibration.safetensors", layers, model=identify(model))
ranking = [7 * place % 256 for place in range(256)]
vocab = draft_vocab_file.encode(ranking, model="small", notes={"coverage": {256: 1.0}})
(STORED / "draft_vocab.json").write_bytes(vocab)
_save([Result("small", 1024, 1, 0, 50.0, 0.5, None, 4096)], STORED / "bench_serve.json", local=True)
run("bench attention --heads 2/1/64 --q 1 --batch 1x64 --kv fp6 --json", "bench_attention.json")
run("bench linear --shapes 64x64 --rows 1 --json", "bench_linear.json")
run("tune --shapes 64x64 --rows 1,16 --output", "tuning_table.json")
