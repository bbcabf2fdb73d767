"""Records data/smollm2_qkv.safetensors, so that machines without the model can test on its data."""

import torch
from safetensors.torch import save_file
from sample_models import DATA, SMOLLM2, hub_model
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

LAYERS = (0, 20)
TOKENS = 80


def main():
    recorded = {}

    def record(module, *states, **options):
        if module.layer_idx in LAYERS:
            for name, tensor in zip("qkv", states, strict=False):
                rows = tensor[0].transpose(0, 1)
                recorded[f"{module.layer_idx}.{name}"] = rows.bfloat16().contiguous()
        return sdpa_attention_forward(module, *states, **options)

    AttentionInterface.register("record", record)
    model, tokenizer = hub_model(SMOLLM2, attn_implementation="record")
    token_ids = tokenizer.encode((DATA / "prose.txt").read_text())[:TOKENS]
    with torch.no_grad():
        model(torch.tensor([token_ids]))
    save_file(recorded, DATA / "smollm2_qkv.safetensors", metadata={"model": SMOLLM2})


if __name__ == "__main__":
    main()
