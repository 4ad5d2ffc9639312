"""The subblocks of a CZI file: czifile lists them, and imagecodecs unpacks them.

The czifile for Python 3.11 cannot unpack Zstandard, which ZEN often writes, and names things otherwise than later
ones. So only its directory is used, and the voxels take one path under every Python.
"""

import struct
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import czifile
import imagecodecs
import numpy as np

from ...engine.errors import InputError
from .mapped import Mapped

AXES = "TCZYX"
_SEGMENT_HEADER = 32  # Bytes.
_SUBBLOCK_HEADER = struct.Struct("<16s16xiiq")  # Its mark, and the sizes of its metadata, attachments and voxels.
_LEAST_ENTRY = 240  # The bytes that a subblock keeps for its own copy of its directory entry.
_JPEG, _LZW, _JPEG_XR, _ZSTD, _ZSTD_WITH_HEADER = 1, 2, 4, 5, 6
_SPLIT_BYTES = b"\x03\x01\x01"  # The header which says that all low bytes come first, and then all high ones.


@dataclass(frozen=True, eq=False)
class Subblock:
    """One tile of a plane, or now and then of several planes."""

    path: Path
    position: int  # Of its segment in the file, in bytes.
    entry_size: int  # The bytes of its directory entry.
    start: tuple[int, ...]  # t,c,z,y,x
    shape: tuple[int, ...]  # t,c,z,y,x
    further: dict[str, int]  # Its index along every other axis, of which S is the scene.
    mosaic_index: int
    dtype: np.dtype
    samples: int  # 1 for grey, 3 for colour, and 4 for colour with an unused alpha.
    compression: int

    @property
    def colours(self) -> int:
        return min(self.samples, 3)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.samples * self.dtype.itemsize

    @cached_property
    def span(self) -> tuple[int, int]:
        """Where its voxels start in the file, and how many bytes they take there."""
        with self.path.open("rb") as file:
            file.seek(self.position)
            mark, metadata, _, size = _SUBBLOCK_HEADER.unpack(file.read(_SUBBLOCK_HEADER.size))
        if not mark.startswith(b"ZISRAWSUBBLOCK"):
            raise ValueError("a tile is not where the directory says")
        return self.position + _SUBBLOCK_HEADER.size + max(self.entry_size, _LEAST_ENTRY) + metadata, size

    @cached_property
    def mapped(self) -> Mapped:
        """The voxels of an uncompressed subblock as t,c,z,y,x and samples."""
        return Mapped(self.path, self.span[0], (*self.shape, self.samples), self.dtype)

    def sample_of(self, colour: int) -> int:
        """Return where red (0), green (1) or blue (2) is among the samples. Only the JPEG codecs put red first."""
        if self.samples == 1:
            return 0
        return colour if self.compression in (_JPEG, _JPEG_XR) else 2 - colour


def directory(path: Path) -> tuple[list[Subblock], str]:
    """Return the subblocks of full resolution, and the file's XML."""
    with czifile.CziFile(path) as czi, path.open("rb") as file:
        file.seek(czi.header.directory_position)
        head = file.read(_SEGMENT_HEADER + 4)
        if not head.startswith(b"ZISRAWDIRECTORY"):  # czifile would pass off what is left as a smaller image.
            raise EOFError("its directory of tiles is missing")
        entries, xml = czi.subblock_directory, czi.metadata()
    if len(entries) != int.from_bytes(head[-4:], "little") or any(entry.file_part for entry in entries):
        raise InputError(f"{path} is one of several files of a CZI. In ZEN, save it as a single file.")
    absolute = path.absolute()
    subblocks = [_subblock(absolute, entry) for entry in entries if entry.shape == entry.stored_shape]
    if unknown := {each.compression for each in subblocks} - {0, _JPEG, _LZW, _JPEG_XR, _ZSTD, _ZSTD_WITH_HEADER}:
        raise InputError(f"{path} has CZI compression {min(unknown)}. In ZEN, save it uncompressed or with zstd.")
    return subblocks, str(xml or "")


def _subblock(path: Path, entry: Any) -> Subblock:
    axes = (entry.dims if hasattr(entry, "dims") else entry.axes)[:-1]  # The last one counts samples.
    starts, sizes = dict(zip(axes, entry.start, strict=False)), dict(zip(axes, entry.shape, strict=False))
    start, shape = tuple(starts.pop(axis, 0) for axis in AXES), tuple(sizes.get(axis, 1) for axis in AXES)
    starts.setdefault("S", max(getattr(entry, "scene_index", 0), 0))
    long = [axis for axis in axes if sizes[axis] > 1]
    if long != [axis for axis in AXES if axis in long]:
        raise InputError(f"{path} has tiles with the axes {''.join(long)}. In ZEN, export it as OME-TIFF.")
    kind = np.dtype(entry.dtype).base, entry.shape[-1], int(entry.compression)
    return Subblock(path, entry.file_position, entry.storage_size, start, shape, starts, entry.mosaic_index or 0, *kind)


def decoded(tile: Subblock) -> np.ndarray:
    """Return the voxels of a compressed subblock as t,c,z,y,x and samples."""
    with tile.path.open("rb") as file:
        file.seek(tile.span[0])
        packed = file.read(tile.span[1])
    if tile.compression in (_JPEG, _JPEG_XR):
        pixels = (imagecodecs.jpeg8_decode if tile.compression == _JPEG else imagecodecs.jpegxr_decode)(packed)
        return pixels.reshape(*tile.shape, tile.samples)
    header = packed[: packed[0]] if tile.compression == _ZSTD_WITH_HEADER else b""
    unpack = imagecodecs.lzw_decode if tile.compression == _LZW else imagecodecs.zstd_decode
    octets = np.frombuffer(unpack(packed[len(header) :], out=tile.nbytes), np.uint8)
    if header == _SPLIT_BYTES and tile.dtype.itemsize == 2:
        octets = np.stack(np.split(octets, 2), axis=1)
    return octets.view(tile.dtype).reshape(*tile.shape, tile.samples)
