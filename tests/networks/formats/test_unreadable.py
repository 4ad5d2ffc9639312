"""Another tool's files that hold no whole model are named for what they are."""

import h5py
import pytest
from nnunet_folders import Results, save_pth
from znn.engine import InputError, describe, load_model


def test_the_refusal_gives_the_way_to_run_it(tmp_path):
    save_pth(tmp_path / "cyto3", {})
    save_pth(tmp_path / "x.pt", {})
    (tmp_path / "model.safetensors").write_bytes(bytes(8))
    (tmp_path / "stardist").mkdir()
    with h5py.File(tmp_path / "stardist/weights_best.h5", "w") as file:
        file.attrs["keras_version"] = "2.4.0"
    (dataset := tmp_path / "results/Dataset001_Liver").mkdir(parents=True)
    Results().write(dataset)
    (tmp_path / "plans.json").touch()
    for name, words in {
        "cyto3": "torch.compile",
        "x.pt": "PyTorch's weights",
        "model.safetensors": "to ONNX",
        "stardist": "tf2onnx",
        "stardist/weights_best.h5": "tf2onnx",
        "results": "one: Dataset001_Liver",
        ".": "fold_0",
    }.items():
        for call in load_model, describe:
            with pytest.raises(InputError, match=words):
                call(tmp_path / name)
