"""Files that the first release stored. The archives in fixtures/ are never made again: mend the code, not them."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import h5py
import numpy as np
import pytest
from znn.engine import InputError, load_model, predict
from znn.engine.networks.model import load_state

FIXTURES = Path(__file__).parent / "fixtures"
COMMAND = """train --image image.npy --label label.npy --task affinities --offsets short --voxel-size 20,20,20
--widths 2,2 --patch 8,12,16 --batch 2 --threads 1 --rate 0.02 --steps 60 --out run"""
"""It was stopped by Ctrl-C after step 30. The name of its folder was then replaced by /lab."""


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    """The archives hold plain files. They are packed because HDF5 spends 2 kB on each array, however small."""
    monkeypatch.chdir(tmp_path)
    for archive in FIXTURES.glob("format-1-*.tar.xz"):
        shutil.unpack_archive(archive)


def holds(whole, part):
    """Whether all of `part` is in `whole`, which may have gained keys."""
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("path", ["local.h5", "global.h5", "recurrent.h5", "run/model.h5", "run/checkpoint.h5"])
def test_a_model_opens_whole(path):
    model = load_model(path)
    with h5py.File(path) as file:
        assert holds(model.describe() | {"network": model.network.describe()}, json.loads(file["header"][()]))
        assert set(map(unquote, file["arrays"])) == set(model.network.arrays)
        for name, stored in file["arrays"].items():
            np.testing.assert_array_equal(model.network.arrays[unquote(name)], stored, strict=True)


@pytest.mark.parametrize("name", ["local", "global", "recurrent"])
def test_a_model_predicts_what_it_did(name):
    stored = np.load(f"{name}.npz")
    np.testing.assert_allclose(predict(f"{name}.h5", stored["image"]), stored["prediction"], atol=1e-4)


def test_a_model_keeps_the_fingerprint_that_its_results_record():
    """A new setting of a model or of a layer must not count while it has its default."""
    recorded = {"local.h5": "c382713331d449e9", "global.h5": "a215fc09e3f07040", "recurrent.h5": "dd6614d92855f9c6"}
    assert {path: load_model(path).fingerprint()[:16] for path in recorded} == recorded


def test_damage_to_a_chunk_index_is_refused():
    content, want = Path("global.h5").read_bytes(), load_model("global.h5").fingerprint()
    start = content.index(b"TREE\x01")
    for place in range(start, start + 90):
        Path("flipped.h5").write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with suppress(InputError):
            assert load_model("flipped.h5").fingerprint() == want


def test_the_model_of_an_interrupted_run_says_so(caplog):
    load_model("run")
    assert "not finished" in caplog.text


def test_the_models_hold_every_layer_and_function_of_format_1():
    layers = [layer for path in Path().glob("*.h5") for layer in load_model(path).network.all_layers]
    assert len({layer.type for layer in layers}) == 28
    assert len({layer.function for layer in layers if layer.type == "activation"}) == 10


def test_an_interrupted_run_resumes_and_finishes(znn):
    image, expected = np.load("image.npy")[:8, :12, :12], np.load("expected.npz")
    np.testing.assert_allclose(predict("run", image), expected["interrupted"], atol=1e-4)
    before = load_state("run/checkpoint.h5")

    result = znn(*COMMAND.split())
    assert result.exit_code == 0 and "Resuming after step 30" in result.stderr
    after = load_state("run/checkpoint.h5")
    assert (after["step"], after["finished"], after["settings"]["optimizer"]) == (60, True, "adamw")
    assert holds(after["settings"], {key: before["settings"][key] for key in ("rate", "weight_decay", "loss")})
    assert after["history"]["losses"][:30] == before["history"]["losses"]
    # A later release may draw other patches, so it need only come near the run that was never stopped.
    gap = np.abs(expected["interrupted"] - expected["finished"]).mean()
    assert np.abs(predict("run", image) - expected["finished"]).mean() < gap / 3


def test_the_optimiser_of_an_interrupted_run_is_restored_whole(znn):
    before = load_state("run/checkpoint.h5")
    assert znn(*COMMAND.replace("--steps 60", "--steps 30").split()).exit_code == 0
    after = load_state("run/checkpoint.h5")
    arrays = [name for name, value in before.items() if isinstance(value, np.ndarray)]
    assert after["finished"] and arrays
    for name in arrays:
        np.testing.assert_array_equal(after[name], before[name], name)


def test_no_path_of_a_real_machine_is_stored():
    text = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert b"/lab/image.npy" in text
    assert not [folder for folder in (b"/tmp", b"/home", b"/work", b"/root", b"/Users") if folder in text]
