"""The shapes that `thrud tune MODEL` reads from a config."""

import pytest

from thrud.tools.common.linear_shapes import parse_shapes

transformers = pytest.importorskip("transformers")
model_shapes = pytest.importorskip("thrud.tools.tuning.models").model_shapes


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    transformers.Qwen3Config(num_hidden_layers=1, **sizes, **heads).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("gpus", "shapes"),
    [
        (1, "qwen3-8b 1024x4096 12288x4096 151936x4096 151936x4096:fp8"),
        (2, "3072x4096 4096x2048 12288x4096 4096x6144 75968x4096 75968x4096:fp8"),
        (16, "512x4096 4096x256 1536x4096 4096x768 9496x4096 9496x4096:fp8"),  # KV heads repeat.
    ],
)
def test_layers_are_fused_and_shared_as_in_vllm(qwen3_8b, gpus, shapes):
    assert sorted(model_shapes(qwen3_8b, gpus)) == sorted(parse_shapes(shapes.split()))


def test_heads_that_cannot_be_shared(qwen3_8b):
    with pytest.raises(ValueError, match="32 heads cannot be shared among 3"):
        model_shapes(qwen3_8b, 3)
