"""Which checkpoints an nnU-Net folder stands for, and what is refused. tests/inference/test_nnunet.py runs them."""

import json
import shutil
import traceback
from functools import reduce

import numpy as np
import pytest
from nnunet_folders import Results, save_pth
from znn.engine import load_model
from znn.engine.errors import InputError
from znn.engine.networks.formats import names_network

BASE = ("configurations", "base")
ARGUMENTS = (*BASE, "architecture", "arch_kwargs")


def folds_of(path, folds=None):
    return load_model(path, folds).details["nnunet"]["folds"]


def edit(path, keys, value):
    content = json.loads(path.read_text())
    reduce(dict.__getitem__, keys[:-1], content)[keys[-1]] = value
    path.write_text(json.dumps(content))


def test_folds_are_chosen_by_option_or_by_path(tmp_path):
    results = Results(folds=(0, 2, 10, "all"))
    folder = results.write(tmp_path)
    assert folds_of(folder) == folds_of(tmp_path) == ["0", "2", "10"]
    assert folds_of(folder, "2,0") == folds_of(folder, [2, 0, 2]) == ["2", "0"]
    assert folds_of(folder, "all") == folds_of(folder / "fold_all") == ["all"]
    assert folds_of(folder, 2) == folds_of(folder / "fold_2" / "checkpoint_final.pth") == ["2"]
    model = load_model(folder, "2,0")
    for network, fold in zip((model.network, *model.folds), (2, 0), strict=True):
        name = "decoder.seg_layers.0.bias"
        np.testing.assert_array_equal(network.arrays[name].ravel(), results.weights(fold)[name])
    with pytest.raises(InputError, match=r"no fold_1\. Choose --folds from: 0, 2, 10, all"):
        load_model(folder, "0,1")
    with pytest.raises(InputError, match="--folds takes"):
        load_model(folder, "../0")
    model.save(tmp_path / "model.h5")
    with pytest.raises(InputError, match="--folds is for"):
        load_model(tmp_path / "model.h5", 0)


def test_unfinished_folds_are_left_out_unless_all_are(tmp_path, caplog):
    folder = Results(folds=(0, 1)).write(tmp_path)
    for fold, expected, warning in ("1", ["0"], "left out: 1"), ("0", ["0", "1"], "checkpoint_best.pth stands in"):
        (folder / f"fold_{fold}/checkpoint_final.pth").rename(folder / f"fold_{fold}/checkpoint_best.pth")
        assert folds_of(folder) == expected and warning in caplog.text


def test_a_dataset_with_two_configurations_lists_them(tmp_path):
    Results("3d_cascade_fullres", previous=Results("3d_lowres")).write(tmp_path)
    with pytest.raises(InputError, match="__3d_cascade_fullres, nnUNetTrainer__nnUNetPlans__3d_lowres"):
        load_model(tmp_path)
    shutil.rmtree(tmp_path / "nnUNetTrainer__nnUNetPlans__3d_lowres")
    with pytest.raises(InputError, match="needs the results of 3d_lowres"):
        load_model(tmp_path)


@pytest.mark.parametrize("residual", [False, True])
def test_old_plans_give_the_same_model(tmp_path, residual):
    shared = {"residual": residual, "schemes": ("CTNormalization",)}
    old, new = (load_model(Results(is_old=age, **shared).write(tmp_path / str(age))) for age in (True, False))
    assert old.fingerprint() == new.fingerprint()


@pytest.mark.parametrize(
    "ending",
    ["_5epochs", "NoMirroring", "_4000epochs_NoMirroring", "DA5Segord0", "_onlyMirror01_DA5", "VanillaAdam3en4"],
)
def test_trainers_that_change_only_training_are_read(tmp_path, ending):
    assert folds_of(Results(trainer=f"nnUNetTrainer{ending}").write(tmp_path)) == ["0"]


@pytest.mark.parametrize("trainer", ["nnUNet_Primus_M_Trainer", "nnUNetTrainerUMambaBot", "nnUNetTrainer_5epochs_mine"])
def test_other_trainers_are_refused_by_name(tmp_path, trainer):
    with pytest.raises(InputError, match=f"custom trainer '{trainer}'"):
        load_model(Results(trainer=trainer).write(tmp_path))


@pytest.mark.parametrize(
    "keys, value, message",
    [
        (("label_manager",), "Mine", "label_manager 'Mine'"),
        (("image_reader_writer",), "Mine", "image reader 'Mine'"),
        ((*BASE, "preprocessor_name"), "Mine", "preprocessor_name 'Mine'"),
        ((*BASE, "resampling_fn_data"), "resample_torch_fornnunet", "'resample_torch_fornnunet'"),
        ((*BASE, "resampling_fn_data_kwargs", "order"), 5, "order '5'"),
        ((*BASE, "normalization_schemes"), ["Mine"], "scheme 'Mine'"),
        ((*BASE, "architecture", "network_class_name"), "os.system", "network 'system'"),
        ((*ARGUMENTS, "nonlin"), "torch.nn.Mish", "nonlin 'Mish'"),
        ((*ARGUMENTS, "norm_op"), "torch.nn.GroupNorm", "norm_op 'GroupNorm'"),
        ((*ARGUMENTS, "squeeze_excitation"), True, "setting 'squeeze_excitation'"),
        ((*ARGUMENTS, "conv_bias"), False, r"weight '.*\.bias'"),
        ((*ARGUMENTS, "features_per_stage"), [4, 7], "not trained by"),
        ((*ARGUMENTS, "features_per_stage"), [1000, 1000], "too small for the network"),
        ((*ARGUMENTS, "features_per_stage"), 10**12, "must have 1 to"),
        ((*ARGUMENTS, "n_stages"), 10**9, "damaged at 'n_stages'"),
        ((*ARGUMENTS, "n_stages"), 3, "2 entries for 3 stages"),
        ((*ARGUMENTS, "n_conv_per_stage"), 10**9, "damaged at 'n_conv_per_stage'"),
        ((*BASE, "patch_size"), [4096] * 3, "over the limit"),
        ((*BASE, "patch_size"), [8, 8, 9], "do not suit"),
        ((*BASE, "normalization_schemes"), [], "does not normalise"),
        ((*BASE, "inherits_from"), "3d_fullres", "inherits from itself"),
        ((*BASE, "previous_stage"), "x/../../other", "damaged at 'previous_stage'"),
        (("configurations", "3d_fullres", "spacing"), [1, 0, float("nan")], "damaged at 'spacing'"),
        (("transpose_forward",), [1, 0, 2], "does not undo"),
    ],
)
def test_plans_that_cannot_be_followed_are_refused(tmp_path, keys, value, message):
    edit(Results().write(tmp_path) / "plans.json", keys, value)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


def test_a_cascade_that_follows_itself_is_refused(tmp_path):
    folder = Results(previous=Results("other")).write(tmp_path)
    edit(folder / "plans.json", ("configurations", "3d_fullres", "previous_stage"), "3d_fullres")
    with pytest.raises(InputError, match="stages"):
        load_model(folder, 0)


def test_files_that_are_missing_or_lie_elsewhere_are_named(tmp_path):
    folder = Results().write(tmp_path / "dataset")
    (folder / "plans.json").rename(tmp_path / "plans.json")
    with pytest.raises(InputError, match=r"lacks plans\.json"):
        load_model(folder)
    (folder / "plans.json").symlink_to(tmp_path / "plans.json")
    with pytest.raises(InputError, match="leads out of"):
        load_model(folder)
    (folder / "plans.json").rename(folder / "plans.pkl")
    with pytest.raises(InputError, match="nnU-Net v1"):
        load_model(folder)
    with pytest.raises(InputError, match="weights but no network"):
        load_model(save_pth(tmp_path / "weights.pth", {}))


def test_folds_of_different_trainings_are_refused(tmp_path):
    folder = Results().write(tmp_path)
    save_pth(folder / "fold_1/checkpoint_final.pth", Results(mirrors=(0,)).checkpoint(1))
    with pytest.raises(InputError, match="was not trained as"):
        load_model(folder)


def test_folds_that_are_not_nnunets_are_left_to_the_readers_of_volumes(tmp_path):
    (tmp_path / "fold_0").mkdir()
    assert not names_network(tmp_path) and not names_network(tmp_path / "fold_0")


def test_the_traceback_of_a_refusal_does_not_spell_out_a_checkpoint(tmp_path):
    """A pickle can refer to one list twice at each level, so its text doubles with every few bytes."""
    folder = Results().write(tmp_path)
    save_pth(folder / "fold_0/checkpoint_final.pth", {"log": reduce(lambda part, _: [part, part], range(10), "xyzzy")})
    with pytest.raises(InputError, match="trainer_name") as refusal:
        load_model(folder)
    assert "xyzzy'" not in "".join(traceback.format_exception(refusal.value))
