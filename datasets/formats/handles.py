"""Holding HDF5 files open for reading."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

import h5py
import numpy as np

from ...engine.base.files import LOCK_VIOLATION, NO_FLOCK


def open_hdf5(path: Path, **options: Any) -> h5py.File:
    """Open an HDF5 file for reading, with the library's lock against writers where the file system has locks."""
    try:
        return h5py.File(path, "r", **options)
    except OSError as error:
        if f"GetLastError() = {LOCK_VIOLATION})" in str(error):  # On Windows, the library sets no error number.
            raise BlockingIOError(errno.EAGAIN, str(error)) from error
        # A file that this process already has open without the lock can only be opened that way again.
        if error.errno not in NO_FLOCK and "locking flag values don't match" not in str(error):
            raise
        return h5py.File(path, "r", locking=False, **options)


class Reopening:
    """An HDF5 array that can let go of its file while a result is added to it, and opens it again at the next read.

    All handles of one process share HDF5's cache of a file, so none would see the result while one stayed open.
    """

    def __init__(self, open_array: Callable[[], Any], datasets: Sequence[tuple[Path, str]]):
        """`datasets` are the files and names on the way to the voxels, as in `Stored`."""
        self._open, self._array, self.datasets = open_array, open_array(), datasets
        self.shape, self.dtype, self.chunks = self._array.shape, self._array.dtype, self._array.chunks
        _ARRAYS.add(self)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        array = self._array
        if array is None:
            array = self._array = self._open()
        return array[index]

    def release(self) -> None:
        self._array = None


_ARRAYS: WeakSet[Reopening] = WeakSet()


def release_arrays(path: Path, replaced: str) -> None:
    """Close this process's volumes in a file, but not one that reads the dataset which is about to be `replaced`."""
    for array in list(_ARRAYS):
        names = [name for file, name in array.datasets if file == path]
        if names and replaced not in names:
            array.release()


@contextmanager
def releasing_arrays() -> Iterator[None]:
    """Close the HDF5 volumes that the block opens when it ends, rather than whenever Python collects its garbage."""
    before = WeakSet(_ARRAYS)
    try:
        yield
    finally:
        for array in _ARRAYS - before:
            array.release()
