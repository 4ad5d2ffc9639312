"""HDF5 files of weights, written with checksums throughout and read so that damage is refused."""

import mmap
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from zlib import crc32

import h5py
import numpy as np

from ..base.files import write_atomically
from ..errors import InputError

WANTED = "Give a run folder, its model.h5, an nnU-Net folder, a bioimage.io package, an .onnx file or a ZNN checkpoint."
_FLETCHER_BYTES = 4


@contextmanager
def write_hdf5(path: str | Path) -> Iterator[h5py.File]:
    """Build a file in memory, since HDF5 copes badly with a full disk, and then replace `path` atomically."""
    image = BytesIO()
    with h5py.File(image, "w", libver=("v110", "v110")) as file:  # This format checksums its links and chunk indexes.
        yield file
    write_atomically(Path(path), image.getvalue())


def write_array(group: h5py.Group, name: str, array: np.ndarray | np.generic) -> None:
    """Store an array with a Fletcher-32 checksum. HDF5 has none for a scalar, which gets the attribute `crc32`."""
    if array.ndim and array.size:
        group.create_dataset(quote(name, safe=""), data=array, chunks=array.shape, fletcher32=True)
    else:
        group.create_dataset(quote(name, safe=""), data=array).attrs["crc32"] = crc32(array.tobytes())


@contextmanager
def read_hdf5(path: str | Path) -> Iterator[h5py.File]:
    """Open a model without a lock, so that many jobs can. Any fault in reading it is reported with its name."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, LookupError, TypeError, ValueError, AttributeError, RuntimeError, ArithmeticError) as error:
        if not h5py.is_hdf5(path):
            raise InputError(f"{path} is no model, or is damaged. {WANTED}") from error
        raise InputError(f"{path} is damaged ({error}). Copy it again, or give another.") from error


def check_heaps(path: Path) -> None:
    """Refuse a file whose heaps of strings are garbled, since HDF5 would walk through one for ever.

    A heap is `GCOL`, a version and its length, then objects: each an index, a length, and bytes padded to 8. The free
    space has index 0, and its length includes those 16 bytes of header.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = 0
        for start in [match.start() for match in re.finditer(rb"GCOL\x01", content)]:
            if start < end or start + 16 > len(content):
                raise ValueError("its heaps of strings overlap")
            place, end = start + 16, start + struct.unpack_from("<Q", content, start + 8)[0]
            while place + 16 <= min(end, len(content)):
                index, length = struct.unpack_from("<H6xQ", content, place)
                place += 16 + -(-length // 8) * 8 if index else length or len(content)
            if not place <= end <= len(content):
                raise ValueError("a heap of strings is garbled")


def member(group: h5py.Group, name: str) -> Any:
    """Open a dataset or group that the file itself holds. A link could lead anywhere, even to a pipe."""
    if not isinstance(group.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"'{name}' is missing, or is a link")
    return group[name]


def read_array(dataset: h5py.Dataset) -> np.ndarray:
    """Read a dataset, which must be stored whole. HDF5 would give zeros for any part that it cannot find."""
    _extents(dataset)
    array = dataset[...]
    if dataset.fletcher32 and dataset.file.id.get_create_plist().get_version()[0] == 0:  # As znn 0.3 wrote them.
        for place in dataset.iter_chunks():
            if not array[place].any():
                _confirm_zeros(dataset, tuple(part.start for part in place))
    if "crc32" in dataset.attrs and dataset.attrs["crc32"] != crc32(array.tobytes()):
        raise ValueError(f"{dataset.name} fails its checksum")
    return array


class StoredArray:
    """A dataset that is read only when NumPy asks for its values, so that its shape can be checked first."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.dataset, self.shape, self.dtype = dataset, dataset.shape, dataset.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(read_array(self.dataset), dtype)


def stored_arrays(group: h5py.Group) -> Mapping[str, StoredArray]:
    """List a group's arrays by name. Two that share bytes, as after damage to an address, are refused."""
    datasets = {unquote(name): member(group, name) for name in group}
    extents = sorted(extent for dataset in datasets.values() for extent in _extents(dataset))
    if any(start + size > following for (start, size), (following, _) in pairwise(extents)):
        raise ValueError(f"two arrays of {group.name} overlap")
    return {name: StoredArray(dataset) for name, dataset in datasets.items()}


def _extents(dataset: h5py.Dataset) -> list[tuple[int, int]]:
    """Return the offset and length in bytes of each chunk. Files in HDF5's oldest format have no checksum on these."""
    stored, settings = dataset.id, dataset.id.get_create_plist()
    if settings.get_layout() == h5py.h5d.VIRTUAL or settings.get_external_count():
        raise ValueError(f"{dataset.name} is stored in another file")
    if dataset.dtype.kind == "f" and stored.get_type() != h5py.h5t.py_create(dataset.dtype):
        raise ValueError(f"{dataset.name} has an unknown type of number")
    if not dataset.chunks:
        if not dataset.nbytes <= stored.get_storage_size() <= dataset.file.id.get_filesize():
            raise ValueError(f"{dataset.name} is not stored whole")
        return []
    chunks: list[Any] = []
    stored.chunk_iter(chunks.append)
    count = prod(-(-n // side) for n, side in zip(dataset.shape, dataset.chunks, strict=True))
    size = prod(dataset.chunks) * dataset.dtype.itemsize + _FLETCHER_BYTES * dataset.fletcher32
    is_sized = dataset.compression or all(chunk.size == size and not chunk.filter_mask for chunk in chunks)
    if not (is_sized and len({chunk.chunk_offset for chunk in chunks}) == count):
        raise ValueError(f"{dataset.name} is not stored whole")
    return [(chunk.byte_offset, chunk.size) for chunk in chunks]


def _confirm_zeros(dataset: h5py.Dataset, corner: tuple[int, ...]) -> None:
    """Refuse a chunk of zeros that comes from a flipped bit in the chunk index.

    Zeros are their own checksum, so an address that now points into padding passes. The true chunk then lies one bit
    away, with a valid checksum and no owner.
    """
    from numcodecs import Fletcher32

    dataset.id.read_direct_chunk(corner)  # Fails if the index no longer finds the chunk.
    chunk, file = dataset.id.get_chunk_info_by_coord(corner), dataset.file
    with open(file.filename, "rb") as raw:
        for address in (chunk.byte_offset ^ 1 << bit for bit in range(file.id.get_filesize().bit_length())):
            raw.seek(address)
            content = raw.read(chunk.size)
            values = content[:-_FLETCHER_BYTES]
            is_chunk = len(content) == chunk.size and values.strip(b"\0\xff") and Fletcher32().encode(values) == content
            if is_chunk and not any(start <= address < start + size for start, size in _all_extents(file)):
                raise ValueError(f"the address of {dataset.name} is garbled")


def _all_extents(file: h5py.File) -> list[tuple[int, int]]:
    names: list[str] = []
    file.visit(names.append)
    return [extent for name in names if isinstance(file[name], h5py.Dataset) for extent in _extents(file[name])]
