"""HDF5 results.

Every chunk is given its place when the file is made, and none is compressed. Writing a block then changes nothing
but its own voxels, so the file needs no journal to survive a kill.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...engine.errors import InputError
from ..box import Box
from ..formats.hdf5 import read_attributes
from ..formats.stored import reading
from .layout import Writer

LARGEST_SHARED_FILE = 4 << 30  # A dataset joins an existing file on a copy, if that has at most this many bytes.


def sync(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


class Hdf5Blocks(Writer):
    """Collects blocks in a scratch HDF5 file."""

    @property
    def scratch(self) -> Path:
        return self.folder / "blocks"

    @property
    def name(self) -> str:
        return self.dataset or "main"

    def create(self) -> None:
        layout, early = self.layout, h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(self.scratch, "w") as file:
            array = file.create_dataset(
                self.name,
                layout.shape,
                layout.dtype,
                chunks=layout.chunks((16, 128, 128)),
                dcpl=early,
                fill_time="never",
            )
            array.attrs.update(layout.attributes)
            tags = [{"key": axis, "typeFlags": 1 if axis == "c" else 2} for axis in layout.axes]
            array.attrs["axistags"] = json.dumps({"axes": [tag | {"resolution": 0, "description": ""} for tag in tags]})
            if layout.voxel_size:
                array.attrs["element_size_um"] = np.divide(layout.voxel_size, 1000)
                array.attrs["resolution"] = layout.voxel_size
        sync(self.scratch)

    def write(self, box: Box, voxels: np.ndarray) -> None:
        with h5py.File(self.scratch, "r+", rdcc_nbytes=8 << 20) as file:
            file[self.name][..., *box.slices] = voxels
        sync(self.scratch)


class Hdf5Writer(Hdf5Blocks):
    @contextmanager
    def _target(self) -> Iterator[h5py.File]:
        """The existing file, locked against writers. Readers may stay: they keep the file that they opened."""
        with reading(str(self.target)), self.target.open("rb") as held:
            fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if not h5py.is_hdf5(self.target):
                raise InputError(f"{self.target} exists, and is not an HDF5 file. Remove it or choose another output.")
            file = h5py.File(self.target, "r")
        with file:
            yield file

    def _has_content(self) -> bool:
        return self.target.exists() and self.target.stat().st_size > 0

    def _bytes_to_keep(self) -> int:
        """The size of the existing file, or 0 if it holds nothing but the dataset to replace."""
        if not self._has_content():
            return 0
        with self._target() as file:
            is_alone = set(file) <= {self.name} and not file.attrs and not file.userblock_size
        return 0 if is_alone else self.target.stat().st_size

    def existing(self) -> Mapping[str, Any] | None:
        if not self._has_content():
            return None
        with self._target() as file:
            steps = self.name.split("/")
            for depth in range(1, len(steps) + 1):
                name = "/".join(steps[:depth])
                if name not in file:
                    return None
                if not isinstance(file.get(name), h5py.Dataset if name == self.name else h5py.Group) or (
                    isinstance(file.get(name, getlink=True), h5py.ExternalLink)
                ):
                    raise InputError(f"/{name} in {self.target} is in the way of the result. Name another dataset.")
            return read_attributes(file[self.name])

    def is_same(self, dataset: str) -> bool:
        """Whether the result would replace this dataset of the target, under whatever name."""
        with self._target() as file:
            return self.name in file and file[self.name] == file[dataset]

    def room(self) -> int:
        kept = self._bytes_to_keep()
        if kept > LARGEST_SHARED_FILE:
            raise InputError(
                f"{self.target} has {kept / 1e9:.1f} GB of other data. HDF5 cannot be added to safely in place, and "
                "that is too much to copy. Write to a new file."
            )
        return self.layout.nbytes + (kept + self.layout.nbytes if kept else 0)

    def publish(self) -> None:
        if not self._bytes_to_keep():
            self.scratch.replace(self.target)
            return
        merged = self.folder / "merged"
        with self._target():
            shutil.copy(self.target, merged)
            with h5py.File(merged, "r+") as file, h5py.File(self.scratch, "r") as blocks:
                if self.name in file:
                    del file[self.name]
                file.copy(blocks[self.name], self.name)
            sync(merged)
            merged.replace(self.target)
