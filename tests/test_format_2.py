"""Files as the first release with format 2 stored them. They are never made again: mend the code, not the files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from znn.engine import load_model, predict, segment
from znn.engine.networks.model import load_state

COMMAND = """train --image image.npy --label label.npy --voxel-size 200,10,10 --bin 1,2,2 --stem half --widths 8,8
--patch 2,16,16 --batch 2 --threads 1 --steps 60 --out run"""
"""It was stopped by Ctrl-C after step 30. The name of its folder was then replaced by /lab."""


def test_a_model_of_vectors_opens_whole():
    model = load_model(Path(__file__).parent / "fixtures" / "format-2-vectors.h5")
    assert (model.version, model.task, model.mirrors) == (2, "values", (None, (1, -2, 3), (1, 2, -3)))
    np.testing.assert_array_equal(model.network.weights["conv.weight"].ravel(), np.arange(9))
    assert model.fingerprint().startswith("315c6b65997deb06")


def test_a_binned_model_that_matches_contrast_gives_what_it_did(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "format-2-binned.tar.xz", tmp_path)
    model, stored = load_model(tmp_path / "binned.h5"), np.load(tmp_path / "binned.npz")
    assert (model.version, model.normalize, model.fingerprint()[:16]) == (2, "structure", "611808c25523a787")
    prediction = predict(model, stored["image"], threads=1)
    np.testing.assert_allclose(prediction, stored["prediction"], atol=1e-3)  # It is stored in float16.
    assert (segment(prediction, model=model) != stored["objects"]).mean() < 1e-3


def test_a_cascade_with_every_step_gives_what_it_did(tmp_path, znn):
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "format-2-steps.tar.xz", tmp_path)
    model, stored = load_model(tmp_path / "steps.h5"), np.load(tmp_path / "steps.npz")
    assert (model.version, model.fingerprint()[:16]) == (2, "054a0851a8bf8c3a")
    probabilities = predict(model, stored["image"], voxel_size="2,1,1.25mm", labels=False)
    assert (np.abs(probabilities - stored["probabilities"]) > 3e-3).mean() < 0.02  # One earlier label may tip.
    assert (predict(model, stored["image"], voxel_size="2,1,1.25mm") != stored["labels"]).mean() < 0.005
    shown = " ".join(znn("info", tmp_path / "steps.h5").stdout.split())
    assert "regions True, threshold 0.5 (next stage) nan_to_zero reorient order (1, 0, 2)" in shown
    described = json.loads(znn("info", tmp_path / "steps.h5", "--json").stdout)["model"]
    assert (described["folds"], described["previous"]["after"][1]["type"]) == (2, "sigmoid")


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """The state in the checkpoint of the run that `COMMAND` began, which is unpacked in the current folder."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).parent / "fixtures" / "format-2-run.tar.xz")
    return load_state("run/checkpoint.h5")


def test_an_interrupted_run_with_muon_binning_and_a_half_stem_resumes_and_finishes(interrupted, znn):
    image, expected = np.load("image.npy")[:2, :32, :32], np.load("expected.npz")
    np.testing.assert_allclose(predict("run", image), expected["interrupted"], atol=1e-4)
    result = znn(*COMMAND.split())
    assert result.exit_code == 0 and "Resuming after step 30" in result.stderr
    after = load_state("run/checkpoint.h5")
    assert (after["step"], after["finished"], after["settings"]["optimizer"]) == (60, True, "muon")
    assert after["history"]["losses"][:30] == interrupted["history"]["losses"]
    # A later release may draw other patches, so it need only come near the run that was never stopped.
    gap = np.abs(expected["interrupted"] - expected["finished"]).mean()
    assert np.abs(predict("run", image) - expected["finished"]).mean() < gap / 3


def test_muons_state_is_restored_whole(interrupted, znn):
    assert znn(*COMMAND.replace("--steps 60", "--steps 30").split()).exit_code == 0
    after = load_state("run/checkpoint.h5")
    arrays = [name for name, value in interrupted.items() if isinstance(value, np.ndarray)]
    assert after["finished"] and arrays
    for name in arrays:
        np.testing.assert_array_equal(after[name], interrupted[name], name)
