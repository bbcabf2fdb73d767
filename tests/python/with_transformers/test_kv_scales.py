"""Mjolnir's kv_scales files."""

import json
import re

import pytest
import torch

pytest.importorskip("safetensors")

from thrud._files.calibration_file import open_file

NAME = "language_model.model.layers.11.self_attn.attn"
CHANNELS = [[2.0, 2.0, 6.0, 0.0], [4.0, 486.0, 4.0, 1.0]]
GAINS = [[1, 1, 3, 1 / 16], [1, 121.5, 1, 0.25]]


@pytest.fixture
def write(tmp_path):
    def write(layers, *, encoding="utf-8", **fields):
        amax = {name: {"k": k, "v": k} for name, k in layers.items()}
        content = {"format": "mjolnir.kv_scales/2", "model": "a/b", "amax": amax} | fields
        path = tmp_path / "e2m3.json"
        path.write_text(json.dumps(content, indent=1), encoding=encoding, newline="\r\n")
        return path

    return write


def gains(path, key="layers.11", engine_name=None):
    calibration = open_file(path).layer(key, kv_heads=2, head_dim=4, engine_name=engine_name)
    assert not calibration.offset.any()
    return calibration.gain.tolist()


@pytest.mark.parametrize("tag", ["mjolnir.kv_scales/1", "mjolnir.kv_scales/2"])
@pytest.mark.parametrize(
    ("k", "expected"),
    [
        (CHANNELS, GAINS),
        (CHANNELS[1:], GAINS[1:] * 2),
        ([3.5, 20], [[1] * 4] * 2),
        ([3.5], [[1] * 4] * 2),
    ],
)
def test_the_shape_decides_whatever_the_tag(write, tag, k, expected):
    assert gains(write({NAME: k, "extra.layers.12.attn": "ignored"}, format=tag)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_any_unicode_encoding(write, encoding):
    assert gains(write({NAME: CHANNELS}, encoding=encoding)) == GAINS


def test_a_drafter_and_its_target_keep_their_own_layers(write):
    target, mtp, dspark = "model.layers.0.attn", "mtp.layers.0.self_attn.attn", "model.layers.64.a"
    path = write({target: CHANNELS, mtp: CHANNELS[:1], dspark: CHANNELS[1:]})
    assert gains(path, "layers.0") == gains(path, "layers.0", "0.attn") == GAINS
    assert gains(path, "draft.layers.0", mtp) == GAINS[:1] * 2
    assert gains(path, "draft.layers.0", "layers.64.self_attn.attn") == GAINS[1:] * 2
    for name in (mtp, "layers.0.attn"):
        with pytest.raises(ValueError, match=f"{name} is missing"):
            gains(write({target: CHANNELS}), "draft.layers.0", name)


@pytest.mark.parametrize(
    ("layers", "fields", "reason"),
    [
        ({NAME: CHANNELS}, {"format": "mjolnir.kv_scales/3"}, "format is 'mjolnir.kv_scales/3'"),
        ({NAME: CHANNELS}, {"amax": []}, "Expected `object`, got `array`"),
        ({"model.layers.1.attn": CHANNELS}, {}, "layers.11 is missing"),
        ({NAME: CHANNELS, "other.11.attn": CHANNELS}, {}, "could be any of"),
        ({NAME: CHANNELS * 2}, {}, rf"{NAME} has shape \[4, 4\], but the model has 2 KV heads"),
        ({NAME: [[1.0, 2.0]] * 2}, {}, rf"{NAME} has shape \[2, 2\]"),
        ({NAME: []}, {}, rf"{NAME} has shape \[0\]"),
        *[({NAME: k}, {}, f'{NAME} has no "k"') for k in (None, ["1", "2"], [[1], [1, 2]])],
        *[({NAME: [1, x]}, {}, f"{NAME} holds NaN") for x in (torch.nan, torch.inf, 0, -1)],
    ],
)
def test_a_bad_file_is_refused(write, layers, fields, reason):
    path = write(layers, **fields)
    with pytest.raises(ValueError, match=f'{re.escape(str(path))}: .*{reason}.*"thrud calibrate"'):
        gains(path)


@pytest.mark.parametrize("length", [0, 3, 40, -1])
def test_a_file_cut_short_is_refused(write, length):
    path = write({NAME: CHANNELS})
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="cut short"):
        open_file(path)
