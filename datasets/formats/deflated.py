"""Gzipped HDF5 chunks, unpacked outside h5py. Its one lock would let a single thread at a time unpack any file."""

import zlib
from functools import lru_cache, partial
from itertools import product
from math import prod

import h5py
import numpy as np

_PIPELINES = ([h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE])
_SMALLEST = 16 << 10  # Bytes. With smaller chunks, Python's time for each outweighs the unpacking.


def suits(array: h5py.Dataset, filters: list[int]) -> bool:
    is_plain = array.id.get_type() == h5py.h5t.py_create(array.dtype)  # Else HDF5 must convert the numbers.
    return filters in _PIPELINES and is_plain and prod(array.chunks) * array.dtype.itemsize >= _SMALLEST


class Deflated:
    def __init__(self, array: h5py.Dataset, cache_bytes: int):
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        kept = cache_bytes // (prod(self.chunks) * self.dtype.itemsize)
        self._chunk = lru_cache(kept)(partial(_unpack, array, array.shuffle))

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        wanted = [range(size)[part] for part, size in zip(index, self.shape, strict=True)]
        voxels = np.empty(tuple(map(len, wanted)), self.dtype)
        for pieces in product(*map(_pieces, wanted, self.chunks)):
            corner, source, target = zip(*pieces, strict=True)
            voxels[target] = self._chunk(corner)[source]
        return voxels


def _pieces(wanted: range, side: int) -> list[tuple[int, slice, slice]]:
    """Along one axis, each chunk's start, and where its wanted part lies in it and in the result."""
    return [
        (start, slice(low - start, high - start), slice(low - wanted.start, high - wanted.start))
        for start in range(wanted.start // side * side, wanted.stop, side)
        for low, high in [(max(start, wanted.start), min(start + side, wanted.stop))]
    ]


def _unpack(array: h5py.Dataset, shuffled: bool, corner: tuple[int, ...]) -> np.ndarray:
    """HDF5 itself reads what is unusual: a chunk that was never written, or that skipped a filter."""
    dtype, sides = array.dtype, array.chunks
    try:
        skipped, packed = array.id.read_direct_chunk(corner)
        unpacked = b"" if skipped else zlib.decompress(packed, bufsize=prod(sides) * dtype.itemsize)
    except (RuntimeError, OSError, zlib.error):
        unpacked = b""
    if not unpacked:
        return array[*(slice(start, start + side) for start, side in zip(corner, sides, strict=True))]
    octets = np.frombuffer(unpacked, np.uint8)
    if shuffled:
        octets = np.stack(list(octets.reshape(dtype.itemsize, -1)), axis=1)
    return octets.view(dtype).reshape(sides)
