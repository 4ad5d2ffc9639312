"""A run's folder and identity."""

import gc
import logging
from dataclasses import replace

import h5py
import numpy as np
import pytest
from training.tiny import IMAGE, TWO, same_weights
from znn.engine import InputError, load_model, train
from znn.engine.networks.layers import Conv, InstanceNorm
from znn.engine.networks.network import Network
from znn.engine.training.resuming import IDENTITY


def test_an_edited_model_is_kept_and_a_damaged_one_restored(run, tmp_path):
    trained, file = run(steps=1), tmp_path / "run/model.h5"
    replace(trained, segmentation={"threshold": 0.987}).save(file)
    assert run(steps=1).segmentation == load_model(file).segmentation == {"threshold": 0.987}
    trained = run(steps=2)
    assert load_model(tmp_path / "run/model.edited.h5").segmentation == {"threshold": 0.987}
    file.write_bytes(file.read_bytes()[:5000])
    run(steps=2)
    assert load_model(file).fingerprint() == trained.fingerprint()


def test_a_changed_header_or_linked_source_stops_a_run_from_resuming(run, tmp_path):
    with h5py.File(tmp_path / "source.h5", "w") as source, h5py.File(tmp_path / "link.h5", "w") as link:
        source.create_dataset("raw", data=IMAGE).attrs["resolution"] = (9, 9, 9)
        link["raw"] = h5py.ExternalLink("source.h5", "raw")
    run(image=tmp_path / "link.h5", steps=1)
    for resolution, voxel in ((40, 9, 9), IMAGE[0, 0, 0]), ((9, 9, 9), 0):
        with h5py.File(tmp_path / "source.h5", "a") as source:
            source["raw"].attrs["resolution"], source["raw"][0, 0, 0] = resolution, voxel
        with pytest.raises(InputError, match="has changed"):
            run(image=tmp_path / "link.h5", steps=2)


def test_no_file_stays_open_after_training(run, tmp_path):
    with h5py.File(tmp_path / "image.h5", "w") as file:
        file["raw"] = IMAGE
    gc.disable()
    try:
        run(image=tmp_path / "image.h5", steps=1)
        h5py.File(tmp_path / "image.h5", "a").close()
    finally:
        gc.enable()


def test_the_settings_that_checkpoints_store_keep_their_names():
    stored = """holdout axes voxel_size channels normalize task zero ignore boundary offsets net widths weights patch
    output_patch batch mirror augment loss malis balance reduction optimizer rate momentum weight_decay schedule
    anneal_factor anneal_every average seed dtype algorithm"""
    assert set(stored.split()) <= set(IDENTITY)


def test_a_run_may_be_named_like_a_preset(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in 1, 2:
        run("unet", net="unet", steps=steps)
    assert same_weights(run("default", steps=1), run("named", net="preset:unet", steps=1))
    with pytest.raises(InputError, match=r"\./unet or preset:unet"):
        run(net="unet")


def test_a_file_name_need_not_be_utf_8(run, tmp_path, monkeypatch):
    monkeypatch.setattr("znn.engine.base.progress.log.propagate", False)  # pytest-xdist cannot send such a name.
    np.save(tmp_path / "5\udcb5m", IMAGE), np.save(tmp_path / "label", TWO)
    run(image=tmp_path / "5\udcb5m.npy", label=tmp_path / "label.npy", steps=1)
    assert train(tmp_path / "run/config.toml", steps=2).details["steps"] == 2


def test_only_the_log_file_gets_notes_that_the_caller_has_not_asked_for(run, tmp_path, caplog):
    run(steps=1)
    assert "Finished at" in (tmp_path / "run/train.log").read_text()
    assert all(record.levelno >= logging.WARNING for record in caplog.records)
    with caplog.at_level(logging.INFO):
        run(steps=2)
    assert "Finished at" in caplog.text


def test_validation_does_not_repeat_that_patches_are_blended(run, tmp_path, caplog):
    layers = [
        Conv(name="conv", inputs=("input",), channels=1, size=(1, 1, 1)),
        InstanceNorm(name="n", inputs=("conv",)),
    ]
    with caplog.at_level(logging.INFO):
        run(net=Network({"input": 1}, layers), widths=None, steps=1)
    assert "Finished at" in caplog.text and caplog.text.count("cannot be tiled exactly") <= 1
    assert "cannot be tiled exactly" not in (tmp_path / "run/train.log").read_text()
