"""The pages of a TIFF series that is compressed or scattered. Only the strips or tiles in a box are decoded."""

from itertools import product
from math import prod
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from .mapped import Mapped
from .values import chunk_pieces


def check_whole(page: Any) -> None:
    """Refuse a page whose strips or tiles reach past the end of its file."""
    if max(map(add, page.dataoffsets, page.databytecounts)) > page.parent.filehandle.size:
        raise EOFError("a section is cut short")


class Pages:
    """A series as an array. Its first axes count the pages, and the others lie within a page.

    Within a page, tifffile's five axes are used: colour planes, depth, rows, columns and interleaved colours.
    """

    def __init__(self, file: tifffile.TiffFile, series: Any):
        self.file, self.series, self.shape, self.dtype = file, series, series.shape, series.dtype
        self.key = key = series.keyframe
        file.filehandle.set_lock(True)
        long = [axis for axis, length in enumerate(self.shape) if length > 1]
        self.inner = {axis: long.pop() for axis in reversed(range(5)) if key.shaped[axis] > 1}
        self.outer = long
        self.counts = [self.shape[axis] for axis in long]
        if prod(self.counts) != len(series) or any(key.shaped[i] != self.shape[j] for i, j in self.inner.items()):
            raise ValueError(f"its {len(series)} pages of {key.shape} do not make up its shape, {self.shape}")
        sides = (key.tiledepth, key.tilelength, key.tilewidth) if key.is_tiled else (1, key.rowsperstrip, key.shaped[3])
        self.segment = (1, *sides, key.shaped[4])  # The shape of a tile or strip.
        if not key.is_tiled:
            self.chunks = [side if axis in "YXS" else 1 for axis, side in zip(series.axes, self.shape, strict=True)]

    def __del__(self) -> None:
        self.file.close()

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        wanted = [range(size)[part] for part, size in zip(index, self.shape, strict=True)]
        window = [wanted[self.inner[axis]] if axis in self.inner else range(1) for axis in range(5)]
        places = list(product(*(wanted[axis] for axis in self.outer)))
        voxels = np.empty((len(places), *map(len, window)), self.dtype)
        for place, out in zip(places, voxels, strict=True):
            with self.file.filehandle.lock:  # Finding a page may seek.
                page = self.series[int(np.ravel_multi_index(place, self.counts)) if place else 0]
            check_whole(page)
            if out.shape == self.key.shaped and page.parent is self.file:
                page.asarray(out=out.reshape(self.key.shape))  # tifffile decodes a whole page in several threads.
            else:
                self._read_window(page, window, out)
        return voxels.reshape(tuple(map(len, wanted)))

    def _read_window(self, page: Any, window: list[range], out: np.ndarray) -> None:
        key, path = page.keyframe, Path(page.parent.filehandle.path)
        if key.is_final and len(page.dataoffsets) == 1:
            plain = Mapped(path, page.dataoffsets[0], key.shaped, self.dtype.newbyteorder(page.parent.byteorder))
            out[...] = plain[tuple(slice(part.start, part.stop) for part in window)]
            return
        grid = [-(-length // side) for length, side in zip(key.shaped, self.segment, strict=True)]
        with path.open("rb", buffering=0) as file:
            for corner, source, target in chunk_pieces(window, self.segment):
                number = 0
                for start, side, count in zip(corner, self.segment, grid, strict=True):
                    number = number * count + start // side
                offset, size = page.dataoffsets[number], page.databytecounts[number]
                if offset and size:
                    file.seek(offset)
                    packed = file.read(size)
                    segment = key.decode(packed, number, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]
                    out[target] = segment[None][source]
                else:
                    out[target] = key.nodata
