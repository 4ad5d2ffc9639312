"""Fine-tuning an nnU-Net trains on what its network sees, and keeps its steps."""

import numpy as np
import pytest
from nnunet_folders import Results, save_nifti, scan
from znn.engine import Trainer, load_model, predict
from znn.engine.errors import InputError
from znn.engine.training.config import make_config
from znn.engine.training.data import load_training_data

TURNED = {"transpose": (2, 0, 1), "schemes": ("CTNormalization", "NoNormalization")}
REGIONS = {"labels": {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, "regions": (1, 2)}


def settings(folder, results, spacings=((1, 1, 1), (1.5, 1, 0.75))):
    """Write cases whose label is 1 or 2 where the first channel is over 90 or over 105."""
    for seed, spacing in enumerate(spacings):
        image = scan((14, 16, 18), len(results.schemes), seed)
        for channel, voxels in enumerate(image):
            save_nifti(folder / f"images/c{seed}_{channel:04}.nii.gz", voxels, spacing)
        save_nifti(folder / f"labels/c{seed}.nii.gz", np.digitize(image[0], [90, 105]).astype(np.uint8), spacing)
    volumes = {"image": f"{folder}/images/*_0000.nii.gz", "label": f"{folder}/labels/*.nii.gz"}
    return {"net": results.write(folder), "steps": 2, **volumes}


def test_images_and_labels_of_any_spacing_meet_on_the_networks_grid(tmp_path):
    data = load_training_data(make_config(**settings(tmp_path, Results(**TURNED, **REGIONS)), holdout=0))
    assert [each.normalized.shape for each in data.training] == [(2, 18, 14, 16), (2, 14, 21, 16)]
    assert data.config.ignore == 3
    for example, least in zip(data.training, (1, 0.8), strict=True):
        seen = np.digitize(example.normalized.read()[0], [0, 0.6])  # 90 and 105, after the plans' normalisation.
        assert (seen == example.labels.volume.read()[0]).mean() >= least


def test_labels_of_a_part_of_the_image_keep_their_place(tmp_path):
    image = scan((14, 16, 18))[0]
    labels = np.digitize(image, [90, 105]).astype(np.uint8)[5:12, 4:, 3:14]
    net = Results(transpose=(2, 0, 1), schemes=("NoNormalization",)).write(tmp_path)
    config = make_config(
        net=net, volumes=[{"image": image, "label": labels, "offset": (5, 4, 3)}], voxel_size="1,1,1mm", holdout=0
    )
    (example,) = load_training_data(config).training
    values, known = example.labels.read(example.image.box)
    assert known.sum() == 7 * 12 * 11
    np.testing.assert_array_equal(values[0, known], np.digitize(example.normalized.read()[0, known], [90, 105]))


@pytest.mark.parametrize(
    "results",
    [  # One patch covers the first case, so that it makes no difference how patches are blended.
        Results(patch=(18, 14, 16), folds=(0, 1), **TURNED),
        Results(patch=(14, 16, 18), **REGIONS),
        Results("fine", patch=(14, 16, 18), previous=Results("coarse")),
    ],
)
def test_the_new_model_starts_as_the_parent_and_keeps_its_steps(tmp_path, results):
    given, case = settings(tmp_path, results), tmp_path / "images/c0_0000.nii.gz"
    trainer, parent = Trainer(**given, out=tmp_path / "run"), load_model(given["net"], 0)
    is_same = (predict(trainer.model, case, labels=True) == predict(parent, case)).squeeze()
    if results.regions:  # No class lies in the core and outside the whole.
        whole, core = predict(parent, case, labels=False) > 0.5
        is_same = is_same[whole | ~core]
    assert is_same.mean() > 0.99
    assert trainer.run().details["parent"]
    child = load_model(tmp_path / "run")
    assert (child.before, child.classes, bool(child.previous)) == (parent.before, (0, 1, 2), bool(parent.previous))
    probabilities = predict(child, case)
    assert probabilities.shape == (3, 17, 19, 21)
    np.testing.assert_allclose(probabilities.sum(axis=0), 1, atol=1e-5)


def test_another_normalisation_is_refused(tmp_path):
    with pytest.raises(InputError, match="Leave out --normalize"):
        Trainer(**settings(tmp_path, Results()), normalize="unit")
