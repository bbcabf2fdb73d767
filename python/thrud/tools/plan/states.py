"""The size of a recurrent layer's state, which a request holds whatever its length."""

from typing import Any

_SIXTEEN_BITS = 2


def state_bytes(config: Any, *, gpus: int, dtype: str | None = None) -> int | None:
    """For one layer on one GPU. `dtype` overrides the config's. None for an unknown kind of layer.

    A state is the last inputs of a short convolution, in 16 bits, and the recurrence's matrices.
    """
    text = config.get_text_config(decoder=True)

    def first(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names)), None)

    if heads := first("linear_num_value_heads"):  # Gated DeltaNet, as in Qwen3.5.
        values, key_dim = heads * text.linear_value_head_dim, text.linear_key_head_dim
        channels = values + 2 * text.linear_num_key_heads * key_dim
        taps = text.linear_conv_kernel_dim
        recurrent = values * key_dim
    elif size := first("mamba_d_state", "ssm_state_size"):  # Mamba 2, or Mamba without groups.
        heads = first("mamba_n_heads", "mamba_num_heads")
        groups = first("mamba_n_groups", "n_groups")
        head_dim = first("mamba_d_head", "mamba_head_dim")
        width = heads * head_dim if heads and head_dim else text.mamba_expand * text.hidden_size
        channels = width + 2 * size * (max(groups, gpus) if groups else 0)
        taps, recurrent = first("mamba_d_conv", "conv_kernel"), width * size
    elif taps := first("conv_L_cache"):  # A convolution alone, as in LFM2.
        channels, recurrent = text.hidden_size, 0
    else:
        return None
    if dtype in (None, "auto"):
        dtype = first("mamba_ssm_dtype", "mamba_ssm_cache_dtype")
    number_bytes = 4 if dtype == "float32" else _SIXTEEN_BITS
    return int(channels * (taps - 1) * _SIXTEEN_BITS + recurrent * number_bytes) // gpus
