"""Arrange a public data set as the file in data/ that its config reads. README.md says what to download."""

import argparse
import gzip
from pathlib import Path

import h5py
import numpy as np
from znn.datasets.volume import open_volume
from znn.engine import InputError


def read(address, axes=None):
    return open_volume(address, axes).read()[0]


def split(raw, label, training, testing):
    """The first sections are for training, and the next for the test. The two are shares of all sections."""
    middle, end = round(training * len(raw)), round((training + testing) * len(raw))
    return {"train": (raw[:middle], label[:middle]), "test": (raw[middle:end], label[middle:end])}


def isbi2012(folder):
    raw, label = (read(folder / name, "zyx") for name in ("train-volume.tif", "train-labels.tif"))
    return split(raw, label, 20 / 30, 5 / 30)


def medulla(folder):
    """The truth is a volume of supervoxels, and a table that gives the neuron of each."""
    with gzip.open(folder / "groundtruth.h5.gz") as packed, h5py.File(packed) as file:
        supervoxels, table = file["stack"][()], file["transforms"][()]
    neurons = np.zeros(int(table[:, 0].max()) + 1, np.uint32)
    neurons[table[:, 0]] = table[:, 1]
    return split(read(folder / "grayscale_maps"), neurons[supervoxels], 130 / 250, 60 / 250)


def nuclei(folder):
    files = {"train": folder / "train/1135_mini.h5", "test": folder / "val/1137_mini.h5"}
    return {part: (read(f"{file}:/raw"), read(f"{file}:/label")) for part, file in files.items()}


def hippocampus(folder):
    """The first 20 cases, of which the last 5 are for the test."""
    cases = sorted(path.name for path in (folder / "imagesTr").iterdir() if path.name.startswith("hippocampus_"))[:20]
    parts = {}
    for name in cases:
        group = f"{'test' if name in cases[-5:] else 'train'}/{name.removeprefix('hippocampus_')[:3]}"
        parts[group] = read(folder / "imagesTr" / name), read(folder / "labelsTr" / name)
    return parts


SETS = {  # With the voxel size, z, y, x in µm.
    "isbi2012": (isbi2012, (0.05, 0.004, 0.004)),
    "medulla": (medulla, (0.01, 0.01, 0.01)),
    "nuclei": (nuclei, (0.284, 0.127, 0.127)),
    "hippocampus": (hippocampus, (1000, 1000, 1000)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("folder", type=Path, help="The unpacked download.")
    arguments = parser.parse_args()
    (arrange, voxel_size), out = SETS[arguments.name], Path("data", f"{arguments.name}.h5")
    try:
        parts = arrange(arguments.folder)
        out.parent.mkdir(exist_ok=True)
        with h5py.File(out, "x") as file:
            for group, volumes in parts.items():
                for name, volume in zip(("raw", "label"), volumes, strict=True):
                    file.create_dataset(f"{group}/{name}", data=volume).attrs["element_size_um"] = voxel_size
    except (InputError, KeyError, OSError) as error:
        parser.error(str(error))
    print(f"Wrote {out}, with {', '.join(parts)}.")


if __name__ == "__main__":
    main()
