"""A volume in any format, seen as c,z,y,x and read box by box."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.base.options import checked
from ..engine.base.pool import prefetch
from ..engine.base.shared_options import Axes, Channels, Shaped, VolumeLike, integers
from ..engine.errors import InputError
from .axes import settle_axes
from .box import Box, sizes_text
from .digests import by_files, by_voxels, files_digest
from .formats import arrays, read_stored, split_address
from .formats.geometry_record import ATTRIBUTE, whole_geometry
from .formats.stored import Stored, reading
from .frames import FRAME, Located, frame_suffix, located
from .geometry import Geometry, VoxelSize
from .stores.url import Location, Url
from .voxel_size import in_nanometres

SMALL = 128 << 20  # A volume of up to this many bytes is cheap to hold in memory.
_SAMPLES, _SAMPLE_SIDE = 64, 32  # The cubes that stand for a lazy or remote array which is too large to hash.
_READS_AHEAD = 16  # The boxes of a remote volume that `read_each` asks for at once.


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels that are read only when asked for. Derive one from another with `dataclasses.replace`."""

    name: str  # For messages: the address as the user gave it, less any secret.
    shape: tuple[int, ...]  # c,z,y,x
    dtype: np.dtype
    fetch: Callable[[Box], np.ndarray]  # The c,z,y,x voxels of a box inside the volume.
    geometry: Geometry = field(default_factory=Geometry)
    attributes: Mapping[str, Any] = field(default_factory=dict)  # Plain values: "classes", "offsets", "region", ...
    path: Location | None = None  # None for an array that has no file to open again.
    dataset: str | None = None
    axes: str = "czyx"  # As stored.
    view: str = ""  # How the voxels were selected from the file, for the fingerprint.
    files: Sequence[Location] = ()  # As in `Stored`.
    datasets: Sequence[tuple[Path, str]] = ()  # As in `Stored`.
    by_section: bool = False  # Reading part of a section costs as much as reading all of it: see `spooled`.
    unmasked: "Volume | None" = None  # For a NumPy masked array, one channel that is True where nothing is masked.
    lazy_name: str | None = None  # For a lazy array with no `path`, its `LazyVoxels.name`.
    frame: int | None = None  # Which frame of a time-lapse it is, counted from 0.
    is_remote: bool = False  # Each `fetch` waits for a server, and many may wait at once.

    @property
    def box(self) -> Box:
        return Box.of(self.shape[1:])

    @property
    def voxel_size(self) -> VoxelSize | None:
        """The z,y,x sides of a voxel in nm, if all are known."""
        return self.geometry.voxel_size

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read(self, box: Box | None = None) -> np.ndarray:
        """Return the c,z,y,x voxels of a box, or all. Do not change the result: it may be a view of the volume.

        Beyond the faces lies a mirror image, as NumPy's `symmetric` padding gives.
        """
        box = self.box if box is None else box
        if not box.size:
            return np.empty((self.shape[0], *box.shape), self.dtype)
        if self.box.contains(box):
            return self.fetch(box)
        inside = Box.spanning(map(_reflected, box.ranges, self.shape[1:]))
        margins = np.maximum([np.subtract(inside.start, box.start), np.subtract(box.stop, inside.stop)], 0)
        voxels = np.pad(self.fetch(inside), [(0, 0), *margins.T], "symmetric")
        return voxels[:, *box.relative_to(inside.grow(*margins)).slices]

    def read_each(self, boxes: Iterable[Box]) -> Iterator[np.ndarray]:
        """Yield the voxels of each of many small boxes. Those of a remote volume are asked for ahead of need."""
        return prefetch(self.read, boxes, _READS_AHEAD) if self.is_remote else map(self.read, boxes)

    def crop(self, box: Box) -> "Volume":
        """Return the part in `box`, as a volume whose indices start at 0. It keeps its place in space."""
        part = replace(self, shape=(self.shape[0], *box.shape), geometry=self.geometry.shifted(box.start))
        part = replace(part, unmasked=self.unmasked and self.unmasked.crop(box))
        return replace(part, fetch=lambda inner: self.read(inner.shift(box.start)), view=f"{self.view} {box}")

    def loaded(self, limit: int = SMALL) -> "Volume":
        """Return the same volume, read into memory now if it has at most `limit` bytes."""
        if self.nbytes > limit:
            return self
        voxels = self.read()
        return replace(self, fetch=lambda box: voxels[:, *box.slices], by_section=False, is_remote=False)

    def fingerprint(self, out: str | PathLike | None = None) -> str:
        """Return text that changes when the voxels do. `out` is a result that is about to be written."""
        header = f"{self.shape} {self.dtype}"
        if self.is_hashed(out):
            depth = max(SMALL * self.shape[1] // self.nbytes, 1)
            return by_voxels(header, map(self.read, self.box.blocks((depth, *self.shape[2:]))))
        if isinstance(self.path, Path):
            return by_files(f"{header}{self.dataset} {self.axes} {self.view}", self.path, self.files)
        side = np.minimum(self.box.shape, _SAMPLE_SIDE)
        corners = np.outer(range(_SAMPLES), np.sqrt([2, 3, 5])) % 1 * (self.box.shape - side + 1)  # Spread evenly.
        samples = self.read_each(Box.of(side.tolist(), corner) for corner in corners.astype(int).tolist())
        name = f"{self.path} {self.dataset} {files_digest(self.files)}" if self.path else self.lazy_name
        return by_voxels(f"{header} {name} {self.axes} {self.view}", samples)

    def is_hashed(self, out: str | PathLike | None) -> bool:
        """Tell whether the fingerprint reads every voxel. The files' times are no use if `out` goes into one."""
        if self.path is None:
            return self.lazy_name is None or self.nbytes <= 64 * SMALL
        is_shared = out is not None and split_address(out)[0].resolve() in self.files
        return self.nbytes <= (64 * SMALL if is_shared else SMALL)


Source = VolumeLike


@checked
def open_volume(
    source: Source,
    axes: Axes = None,
    voxel_size: str | Sequence[float] | Shaped | None = None,
    channels: Channels = None,
    expected_channels: int | None = None,
) -> Volume:
    """Open `FILE`, `FILE:/DATASET`, a URL, a folder of sections, or a y,x or z,y,x or c,z,y,x array.

    `FILE@t=3` is one frame of a time-lapse. The array may be lazy, as those of Dask, Zarr, h5py and xarray are. It is
    then read box by box, and the axis names and geometry that it has are used.

    `axes` (in stored order) and `voxel_size` (z,y,x in nm, or text such as "2,0.5,0.5um") override the file.
    `channels` selects some, counted from 0. `expected_channels` helps to find the channel axis of a 4-D file that does
    not name its axes.
    """
    if isinstance(source, Volume):
        volume = source
    else:
        file = located(source)
        volume = _arranged(file, axes, expected_channels)
        if channels is None and expected_channels != volume.shape[0] and file.stored.has_opaque_alpha(volume.axes):
            channels = range(volume.shape[0] - 1)
        if file.mask is not None:
            hidden = _arranged(replace(file, stored=replace(file.stored, array=file.mask)), axes, expected_channels)
            unmasked = replace(hidden, fetch=lambda box: ~np.logical_or.reduce(hidden.fetch(box))[None])
            volume = replace(volume, unmasked=replace(unmasked, shape=(1, *volume.shape[1:])))
    if voxel_size is not None:
        volume = replace(volume, geometry=volume.geometry.with_voxel_size(in_nanometres(voxel_size)))
    return volume if channels is None else _selected(volume, list(integers(channels)))


def stored_array(source: Source) -> Stored:
    """Open an address or an array as it is stored, before its axes are settled."""
    return located(source).stored


def _reflected(wanted: range, length: int) -> range:
    """Return the part of an axis that `wanted` shows, itself or in the mirror, out to each face that it crosses."""
    return range(max(min(wanted.start, 2 * length - wanted.stop), 0), min(max(wanted.stop, -wanted.start), length))


@dataclass(frozen=True)
class _Reader:
    """A stored array's voxels as c,z,y,x. Sent to another process, it opens its file again there."""

    name: str
    path: Location | None
    stored: Stored
    axes: str
    channels: int
    dtype: np.dtype
    frame: int

    def __call__(self, box: Box) -> np.ndarray:
        parts = dict(zip("tzyx", (slice(self.frame, self.frame + 1), *box.slices), strict=True))
        order = sorted(range(len(self.axes)), key=lambda place: "czyx".find(self.axes[place]))
        with reading(f"{self.name} at {box}"):
            index = tuple(parts.get(axis, slice(None)) for axis in self.axes)
            return np.asarray(self.stored.array[index], self.dtype).transpose(order).reshape(self.channels, *box.shape)

    def __reduce__(self) -> tuple:
        rest = (self.axes, self.channels, self.dtype, self.frame)
        if self.path is None:
            return _Reader, (self.name, None, self.stored, *rest)
        return _reopened, (self.name, self.path, self.stored.dataset, *rest)


def _reopened(name: str, path: Location, dataset: str | None, *rest: Any) -> _Reader:
    return _Reader(name, path, read_stored(path, dataset), *rest)


def _arranged(file: Located, given: str | None, channels: int | None) -> Volume:
    name, path, stored, array = file.name + frame_suffix(file.frame), file.path, file.stored, file.stored.array
    dtype = np.dtype(array.dtype).newbyteorder("=")
    if dtype.kind not in "biuf" or len(array.shape) < 2 or 0 in array.shape:
        raise InputError(f"{name} is {array.shape} of {dtype}. A volume has real numbers along two or more axes.")
    axes = settle_axes(name, array.shape, stored.axes, file.axes or given, channels)
    _check_frame(file, axes)
    shape = tuple(int(array.shape[axes.index(axis)]) if axis in axes else 1 for axis in "czyx")

    chunk = dict(zip(axes, getattr(array, "chunks", None) or (), strict=False))
    by_section = chunk.get("z", 1) == 1 and chunk.get("y", 0) >= shape[2] and chunk.get("x", 0) >= shape[3]
    fetch = _Reader(name, path and path.absolute(), stored, axes, shape[0], dtype, file.frame or 0)
    geometry = replace(stored, geometry=whole_geometry(stored)).geometry_along(axes)
    attributes = {key: value for key, value in stored.attributes.items() if key != ATTRIBUTE}
    volume = Volume(name, shape, dtype, fetch, geometry, attributes, path, stored.dataset, axes)
    volume = replace(volume, is_remote=isinstance(path, Url), frame=file.frame, view=frame_suffix(file.frame))
    lazy_name = array.name if isinstance(array, arrays.LazyVoxels) else None
    return replace(volume, files=stored.files, datasets=stored.datasets, by_section=by_section, lazy_name=lazy_name)


def _check_frame(file: Located, axes: str) -> None:
    """Refuse a whole time-lapse, which is no single volume, and a frame that is not there."""
    shape = file.stored.array.shape
    count = shape[axes.index("t")] if "t" in axes else 1
    if (file.frame is None and count > 1) or (file.frame or 0) >= count:
        raise InputError(
            f"{file.name} is stored as {sizes_text(shape)} with axes {axes}: it has {count} time points, and one "
            f"volume is needed here. Pick a frame from 0 to {count - 1}, as in {file.name}{FRAME}0, or name its axes "
            "with --axes."
        )


def _selected(volume: Volume, channels: list[int]) -> Volume:
    count = volume.shape[0]
    if not channels or not all(0 <= channel < count for channel in channels):
        raise InputError(f"{volume.name} has channels 0 to {count - 1}, so --channels cannot select {channels}.")
    attributes = dict(volume.attributes)
    for name in ("classes", "offsets"):  # These describe the channels one by one.
        if np.shape(attributes.get(name, ()))[:1] == (count,):
            attributes[name] = [attributes[name][channel] for channel in channels]
    return replace(
        volume,
        shape=(len(channels), *volume.shape[1:]),
        fetch=lambda box: volume.fetch(box)[channels],
        attributes=attributes,
        view=f"{volume.view} {channels}",
    )
