"""The file that THRUD_CALIBRATION names."""

import os
import re

import pytest
import torch
from safetensors.torch import save_file

import thrud
from thrud._files import calibration_file
from thrud._files.calibration_file import CalibrationFile
from thrud._files.identity import Identity

METADATA = {"format": "thrud.calibration", "version": "1", "model": "some/model"}
TENSORS = {"layers.3.offset": torch.arange(128.0).view(2, 64), "layers.3.gain": torch.ones(2, 64)}


@pytest.fixture
def path(tmp_path):
    save_file(TENSORS, tmp_path / "c.safetensors", METADATA)
    return tmp_path / "c.safetensors"


def read(path):
    return CalibrationFile(path).layer("layers.3", kv_heads=2, head_dim=64)


def test_a_version_1_file_written_again_keeps_its_fingerprint(path, tmp_path):
    calibration_file.write(
        tmp_path / "copy", {"layers.3": read(path)}, model=Identity("some/model", 4, {})
    )
    assert torch.equal(read(tmp_path / "copy").offset, TENSORS["layers.3.offset"])
    assert CalibrationFile(tmp_path / "copy").fingerprint == CalibrationFile(path).fingerprint


def test_other_numbers_have_another_fingerprint(path):
    before = CalibrationFile(path).fingerprint
    save_file(TENSORS | {"layers.3.gain": torch.full((2, 64), 1.0000001)}, path, METADATA)
    assert CalibrationFile(path).fingerprint != before


@pytest.mark.parametrize(
    ("tensors", "metadata", "reason"),
    [
        (TENSORS, METADATA | {"version": "3"}, "version 3.*upgrade Thrud"),
        (TENSORS, None, "not a Thrud calibration file"),
        ({"layers.3.offset": torch.ones(2, 64)}, METADATA, "layers.3.gain is missing"),
        (TENSORS | {"layers.3.gain": torch.ones(4, 64)}, METADATA, "layers.3.gain.*2 KV heads"),
        (TENSORS | {"layers.3.gain": torch.zeros(2, 64)}, METADATA, "layers.3: .*positive"),
        (TENSORS | {"layers.3.offset": torch.full((2, 64), torch.nan)}, METADATA, "3: .*NaN"),
    ],
)
def test_a_bad_file_is_refused_with_the_remedy(path, tensors, metadata, reason):
    save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}: .*{reason}.*make a new"):
        read(path)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_file_cut_short_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="cut short"):
        read(path)


def test_another_model_name_only_warns(path):
    with (
        pytest.warns(UserWarning, match="made for some/model, not another"),
        pytest.warns(UserWarning, match="could not be checked against the weights"),
    ):
        CalibrationFile(path).expect_model(Identity("another", 4, {}))


def test_an_interrupted_write_leaves_the_old_file(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    layers = {"layers.0": thrud.Calibration(torch.ones(1, 64), torch.ones(1, 64))}
    with pytest.raises(KeyboardInterrupt):
        calibration_file.write(path, layers, model=Identity("other", 1, {}))
    assert [file.read_bytes() for file in path.parent.iterdir()] == [old]
