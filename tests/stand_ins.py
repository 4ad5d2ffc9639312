"""Tiny made-up files and arrays, under the names that the manual's examples use."""

import gzip
import re
import shutil
from io import BytesIO
from pathlib import Path

import h5py
import nibabel
import numpy as np
import tifffile
import zarr
from nnunet_folders import Results
from PIL import Image
from znn.datasets.synthetic import cells
from znn.engine import export, load_model, load_network, predict
from znn.engine.benchmarks.suite.vendor_files import CziTile, save_czi
from znn.engine.networks.model import Model

ROOT = Path(__file__).parent.parent
RAW, IDS = cells((16, 32, 32), diameter=8)
TWO = (RAW > 120).astype(np.uint8) * 255
ARRAYS = {"raw": RAW, "labels": IDS}
ZNN_GROUPS = {
    "input": {"group_type": "node", "type": "input", "size": 1},
    "conv": {
        "group_type": "edge",
        "type": "conv",
        "init": "xavier",
        "size": "1,3,3",
        "input": "input",
        "output": "out",
    },
    "out": {"group_type": "node", "type": "transfer", "function": "linear", "size": 2},
}


def save(path, array=None, **datasets):
    """Write by the name's ending, with the format's own library. A name without one is a folder of sections."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    match path.suffix:
        case ".h5":
            with h5py.File(path, "w") as file:
                file.update(datasets or {"main": array})
        case ".tif":
            tifffile.imwrite(path, array)
        case ".png":
            Image.fromarray(array).save(path)
        case ".npy":
            np.save(path, array)
        case ".zarr":
            zarr.save_array(str(path), array)
        case ".gz":
            nibabel.save(nibabel.Nifti1Image(array.T, np.eye(4)), path)
        case _:
            for z, section in enumerate(array):
                save(path / f"{z + 1}.tif", section)


def groups(path, names, label):
    save(path, **{f"{name}/{role}": array for name in names for role, array in (("raw", RAW), ("label", label))})


def cases(pattern, array, numbers=(1, 2)):
    for number in numbers:
        save(pattern.format(number), array)


def around(array, corner):
    """An image with `array` at that corner."""
    return np.pad(array, [(start, 0) for start in corner], "wrap")


def toml_network(path, end='activation = "sigmoid"'):
    Path(path).write_text(f'[[layer]]\ntype = "conv"\nchannels = 6\nsize = 1\n{end}')


def znn_network(path):
    blocks = [
        [f"{group['group_type']}s {name}", *(f"{key} {value}" for key, value in list(group.items())[1:])]
        for name, group in ZNN_GROUPS.items()
    ]
    Path(path).write_text("\n".join(line for block in blocks for line in block))


def znn_checkpoint(path):
    settings = {f"{name}/{key}": value for name, group in ZNN_GROUPS.items() for key, value in group.items()}
    save(path, **settings, **{"conv/filters": np.linspace(-1, 1, 18).reshape(1, 2, 1, 3, 3), "out/biases": np.zeros(2)})


def foreign_onnx(path, run):
    """Logits, and no word of how the image was normalised."""
    export(Model(load_network(load_model(run), outputs=6)), path)


def blended_onnx(path):
    toml_network("blended.toml", 'norm = "instance"')
    export(Model(load_network("blended.toml"), patch=RAW.shape), path)


def movie(path):
    tifffile.imwrite(path, np.stack([RAW, RAW[::-1], RAW]), imagej=True, metadata={"axes": "TZYX", "finterval": 30})


def scenes(path):
    save_czi(Path(path), [CziTile({"S": s, "Z": z}, section) for s in (0, 1) for z, section in enumerate(RAW)])


def unequal_pictures(folder, array):
    for z, name in enumerate(("gut", "liver", "skin")):
        save(f"{folder}/{name}.png", array[4 * z, z:])


def isbi2012(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, array, axes in ("train-volume.tif", RAW, "ZYX"), ("train-labels.tif", TWO, "TYX"):  # ImageJ writes both.
        tifffile.imwrite(Path(folder, name), array, byteorder=">", imagej=True, metadata={"axes": axes})


def medulla(folder):
    for z, section in enumerate(RAW):
        save(f"{folder}/grayscale_maps/iso.{z + 2600}.png", section)
    with h5py.File(content := BytesIO(), "w") as file:
        file.update(stack=IDS.astype(np.uint64), transforms=np.array([[n, 7 * n] for n in range(99)], np.uint64))
    Path(folder, "groundtruth.h5.gz").write_bytes(gzip.compress(content.getvalue()))


def nuclei(folder):
    for name in "train/1135_mini.h5", "val/1137_mini.h5":
        save(f"{folder}/{name}", raw=RAW, label=IDS * (TWO > 0))


def hippocampus(folder):
    for role, array in ("imagesTr", RAW), ("labelsTr", (IDS % 3).astype(np.uint8)):
        cases(f"{folder}/{role}/hippocampus_{{:03}}.nii.gz", array, range(23, 31))
        Path(folder, role, "._hippocampus_023.nii.gz").write_bytes(b"A file that macOS leaves in an archive.")


def makers(run):
    """For each name, a function of that name. `run` is the folder of a model that was trained on RAW and IDS."""
    volumes = {
        "crop-image.tif": RAW, "raw.tif": RAW, "stack.ome.tif": np.tile(RAW, (1, 2, 2)), "image.h5": RAW,
        "image.npy": RAW, "volume.zarr": RAW, "raw.zarr": RAW, "image.nii.gz": RAW, "dapi2.tif": RAW, "actin2.tif": RAW,
        "painted.tif": IDS, "labels.tif": IDS, "labels2.tif": IDS, "labels.h5": IDS,
        "crop.tif": IDS, "repainted.h5": IDS, "label.npy": TWO, "crop-done.tif": TWO,
    }  # fmt: skip
    return {
        **{name: lambda name, array=array: save(name, array) for name, array in volumes.items()},
        **dict.fromkeys(("dapi.tif", "actin.tif"), lambda name: save(name, around(RAW, (40, 512, 768)))),
        **dict.fromkeys(("my.toml", "my-net.toml"), toml_network),
        **{path.name: lambda name, path=path: shutil.copy(path, name) for path in ROOT.glob("examples/*.toml")},
        "clicks.csv": lambda name: Path(name).write_text("X,Y,Slice\n5,6,3\n20,9,8\n12,25,13\n27,27,4\n"),
        "run": lambda name: shutil.copytree(run, name),
        "sections": lambda name: save(name, around(RAW, (4, 16, 8))),
        "movie.tif": movie,
        "tissue.czi": scenes,
        "outlines": lambda name: (unequal_pictures("pictures", RAW), unequal_pictures(name, TWO)),
        "raw.h5": lambda name: save(name, raw=RAW),
        "data.h5": lambda name: save(name, raw=RAW, label=TWO),
        "all.h5": lambda name: groups(name, ["train/1", "train/2"], TWO),
        "medulla.h5": lambda name: groups(name, ["train"], IDS),
        "raw/case_*.nii.gz": lambda name: cases("raw/case_{}.nii.gz", RAW),
        "truth/*_seg.nii.gz": lambda name: cases("truth/{}_seg.nii.gz", TWO),
        "scans/*.nii.gz": lambda name: cases("scans/{}.nii.gz", RAW),
        "unet.onnx": lambda name: foreign_onnx(name, run),
        "nnunet.onnx": blended_onnx,
        "package.zip": lambda name: export(run, name),
        "Dataset004_Hippocampus": Results(folds=(0, 1), patch=RAW.shape).write,
        "imagesTs": lambda name: cases("imagesTs/case{}_0000.nii.gz", RAW),
        "imagesTr/*_0000.nii.gz": lambda name: cases("imagesTr/{}_0000.nii.gz", RAW),
        "labelsTr/*.nii.gz": lambda name: cases("labelsTr/{}.nii.gz", (IDS % 3).astype(np.uint8)),
        "N4.znn": znn_network,
        "net_current.h5": znn_checkpoint,
        "data/ISBI-2012-challenge": isbi2012,
        "data/neuroproof_examples/training_sample2": medulla,
        "data/plant-seg/tests/resources/data": nuclei,
        "data/Task04_Hippocampus": hippocampus,
    }


def provide(text, run):
    """Make, in the current folder, what `text` names."""
    for name, make in makers(run).items():
        if re.search(rf"(?<![\w./-]){re.escape(name)}(?![\w.-])", text):
            make(name)


def variables(run):
    """What the Python examples take as given."""
    return ARRAYS | {"model": load_model(run), "affinities": predict(run, RAW)}
