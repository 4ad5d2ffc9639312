"""Files as the first release with format 2 stored them. They are never made again: mend the code, not the files."""

import json
import tarfile
from pathlib import Path

import numpy as np
from znn.engine import load_model, predict, segment


def test_a_model_of_vectors_opens_whole():
    model = load_model(Path(__file__).parent / "fixtures" / "format-2-vectors.h5")
    assert (model.version, model.task, model.mirrors) == (2, "values", (None, (1, -2, 3), (1, 2, -3)))
    np.testing.assert_array_equal(model.network.weights["conv.weight"].ravel(), np.arange(9))
    assert model.fingerprint().startswith("315c6b65997deb06")


def test_a_binned_model_that_matches_contrast_gives_what_it_did(tmp_path):
    with tarfile.open(Path(__file__).parent / "fixtures" / "format-2-binned.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model, stored = load_model(tmp_path / "binned.h5"), np.load(tmp_path / "binned.npz")
    assert (model.version, model.normalize, model.fingerprint()[:16]) == (2, "structure", "611808c25523a787")
    prediction = predict(model, stored["image"], threads=1)
    np.testing.assert_allclose(prediction, stored["prediction"], atol=1e-3)  # It is stored in float16.
    assert (segment(prediction, model=model) != stored["objects"]).mean() < 1e-3


def test_a_cascade_with_every_step_gives_what_it_did(tmp_path, znn):
    with tarfile.open(Path(__file__).parent / "fixtures" / "format-2-steps.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model, stored = load_model(tmp_path / "steps.h5"), np.load(tmp_path / "steps.npz")
    assert (model.version, model.fingerprint()[:16]) == (2, "054a0851a8bf8c3a")
    probabilities = predict(model, stored["image"], voxel_size="2,1,1.25mm", labels=False)
    assert (np.abs(probabilities - stored["probabilities"]) > 3e-3).mean() < 0.02  # One earlier label may tip.
    assert (predict(model, stored["image"], voxel_size="2,1,1.25mm") != stored["labels"]).mean() < 0.005
    shown = " ".join(znn("info", tmp_path / "steps.h5").stdout.split())
    assert "regions True, threshold 0.5 (next stage) nan_to_zero reorient order (1, 0, 2)" in shown
    described = json.loads(znn("info", tmp_path / "steps.h5", "--json").stdout)["model"]
    assert (described["folds"], described["previous"]["after"][1]["type"]) == (2, "sigmoid")
