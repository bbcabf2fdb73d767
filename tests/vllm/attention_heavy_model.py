"""Usage: python attention_heavy_model.py FOLDER

Writes what docs/vllm.md measures: a random model with the heads of Qwen3.8-27B's 16 full-attention
layers and little else (3.4 GB), an EAGLE drafter for it, and text in its vocabulary.
"""

import random
import sys
from pathlib import Path

import tiny_models
import torch
import transformers

SHAPE = {
    "hidden_size": 6144,  # Not 5,120: the drafter is a Llama, whose heads must divide it.
    "intermediate_size": 1024,
    "num_hidden_layers": 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 65536,
    "initializer_range": 0.02,
}


def write(folder):
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        tiny_models.save(folder / "model", transformers.Qwen3Config(**tiny_models.SHAPE | SHAPE))
        tiny_models.eagle_drafter(folder / "eagle", **SHAPE)
    words = (f"t{token}" for token in random.Random(0).choices(range(3, 300), k=50_000))
    (folder / "text.txt").write_text(" ".join(words))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
