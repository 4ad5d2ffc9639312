"""The base class of each format's writer, and the checksum of stored voxels."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...engine.base.block_loop import MapUnordered
from ...engine.base.files import restore_hard_links
from ...engine.errors import InputError
from ..box import Box, Triple
from ..formats import output_format, split_address
from ..stores.url import Location, Url
from .identity import digest
from .layout import Layout

Piece = tuple[int, Box, np.ndarray | None]  # A channel, a box, and its z,y,x voxels, or None for zeros with no file.


def voxel_sum(voxels: np.ndarray, box: Box, channel: int = 0) -> int:
    """Return a checksum of the voxels in a box, which are z,y,x or else c,z,y,x from `channel` on.

    It adds up the bits of each row, weighted by the row's place. So zeros give 0, and the sums of a box's parts add up
    to that of the box, modulo 2⁶⁴, however it is cut.
    """
    rows = voxels.view(f"u{voxels.itemsize}").sum(-1, np.uint64).reshape(-1, *box.shape[:2])
    c, z, y = np.ix_(range(channel, channel + len(rows)), *box.ranges[:2])
    weights = ((c << 44) + (z << 22) + y).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return int((rows * ((weights ^ weights >> np.uint64(29)) | np.uint64(1))).sum())


def sum_of(pieces: Iterable[Piece]) -> int:
    """Return the `voxel_sum` of a box from its pieces."""
    return sum(voxel_sum(voxels, box, channel) for channel, box, voxels in pieces if voxels is not None) % 2**64


class Writer(ABC):
    """Builds one result in a scratch `folder`, and then moves it to `target`. Its constructor touches nothing."""

    is_shareable = False  # Whether several processes may write at once, each to chunks of its own.
    frame_suffix = ""  # If the format has a time axis, the format of the frames that `join` takes.

    def __init__(self, address: str | PathLike, layout: Layout):
        path, dataset = split_address(address)
        assert isinstance(path, Path)
        self.address, self.layout, self.target = str(address), layout, path.resolve()
        self.place: Location = self.target  # Where the user finds the result. For a bucket, `target` is a stand-in.
        self.dataset = dataset or "main"  # The result's name, if its file can hold several.
        self.folder = Path(f"{self.target}.partial") / digest(self.dataset)[:8]
        self.scratch = self.folder / "blocks"  # The file or folder that collects the blocks.
        self.work = self.folder / "work"  # The folder for the command's own scratch files.
        self.channels = range(prod(layout.shape[:-3]))  # Object ids count as one channel.

    @abstractmethod
    def existing(self) -> Mapping[str, Any] | None:
        """Return the attributes of what the result would replace, or None if there is nothing in its place."""

    def check_replaceable(self) -> None:  # noqa: B027
        """Refuse to replace what exists if that would take other data with it."""

    @abstractmethod
    def room(self) -> int:
        """Return the bytes of disk that the work needs at its peak, or refuse a result that cannot be written."""

    @abstractmethod
    def create(self) -> None:
        """Make the empty result."""

    @abstractmethod
    def reopen(self) -> bool:
        """Give an earlier run's unfinished result this layout's metadata. Return False if it is too damaged to use."""

    @abstractmethod
    def write(self, box: Box, voxels: np.ndarray) -> None:
        """Store a block. A kill at any point of this must leave all other blocks as they were."""

    @abstractmethod
    def pieces(self, box: Box) -> Iterator[Piece]:
        """Read back what is stored in a box, a few chunks at a time."""

    @abstractmethod
    def chunk_shape(self) -> Triple:
        """Return the z,y,x shape of a chunk, as the first run made it."""

    def store(self, box: Box, voxels: np.ndarray) -> int:
        """Write the voxels of a box in the result's type, and return their `voxel_sum`."""
        voxels = np.asarray(voxels, self.layout.dtype).reshape(*self.layout.shape[:-3], *box.shape)
        checksum = voxel_sum(voxels, box)
        self.write(box, voxels)
        return checksum

    def stored_sum(self, box: Box) -> int:
        """Return the `voxel_sum` of what is stored in a box."""
        return sum_of(self.pieces(box))

    def repair(self, box: Box) -> None:  # noqa: B027
        """Bring whatever `write` derives from a box's voxels into line with them. Nothing else is writing meanwhile."""

    def complete(self, map_unordered: MapUnordered) -> None:  # noqa: B027
        """Derive from the blocks what else the format holds. After a kill, this may be called again.

        Its journals are `log1`, `log2` and so on. They are removed if a block has to be computed again.
        """

    def join(self, frames: Sequence[Path]) -> None:
        """Make the result of a time-lapse ready to `publish`, from the finished result of each frame."""
        raise NotImplementedError

    def frame(self, path: Path) -> Self:
        """Return a writer that reads back one of the frames that `join` is given, as if it had just written it."""
        writer = type(self)(self.address, replace(self.layout, time=None))
        writer.scratch, writer.dataset = path, "main"
        return writer

    @abstractmethod
    def publish(self) -> None:
        """Put the whole result in place, in one step. After a kill, this may be called again."""

    @contextmanager
    def claimed(self, busy: str) -> Iterator[None]:
        """Surround all work on the result, once `folder` is locked. `busy` is the message if another command has it."""
        self.recover()
        yield

    def recover(self) -> None:
        """Finish what an interrupted `publish` has left to do to the target."""
        if self.target.is_file():
            restore_hard_links(self.target)


def make_writer(address: str | PathLike, layout: Layout) -> Writer:
    """Return the writer of the format that the name in `FILE` or `FILE:/DATASET` stands for."""
    path, dataset = split_address(address)
    kind = output_format(path)
    if dataset and not kind.default_dataset:
        raise InputError(f"Only an HDF5 output has named datasets. Leave ':/{dataset}' out of {address}.")
    if isinstance(path, Url):
        return kind.writer_class(in_bucket=True)(address, layout)
    if path.is_dir() and not kind.markers:
        raise InputError(f"{path} is a folder. Choose another name for the output.")
    return kind.writer_class()(address, layout)
