"""HDF5 results: a file of their own, or a dataset that joins the others in a file."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py

from ...engine.base.files import WINDOWS, replace_file, require_space
from ...engine.base.locks import lock_as_hdf5_does
from ...engine.base.progress import advance
from ...engine.errors import InputError
from ..formats.handles import open_hdf5, release_arrays
from ..formats.hdf5 import read_attributes
from ..formats.stored import reading
from .hdf5_blocks import Hdf5Blocks
from .hdf5_edit import CAN_EDIT_IN_PLACE, CannotEditInPlace, InPlaceEdit, end_of_data, redo
from .metadata import hdf5_attributes

_WORTH_COPYING = 3  # A file of up to this many times the result's size gains it on a copy, and a larger one in place.
_REDO_LOG = "redo"  # In `OUT.partial`, where the writer of any dataset of the file finds it.


class Hdf5Writer(Hdf5Blocks):
    """Puts the scratch file in place, or adds its dataset to a file that holds others."""

    frame_suffix = ".h5"

    def existing(self) -> Mapping[str, Any] | None:
        if not self._has_content():
            return None
        with self._target() as file:
            steps = self.dataset.split("/")
            for depth in range(1, len(steps) + 1):
                name = "/".join(steps[:depth])
                if name not in file:
                    return None
                item = file.get(name)
                if not isinstance(item, h5py.Dataset if name == self.dataset else h5py.Group) or item.file != file:
                    raise InputError(f"/{name} in {self.target} is in the way of the result. Name another dataset.")
            return read_attributes(file[self.dataset])

    def room(self) -> int:
        kept, size = self._bytes_to_keep(), self.layout.wanted_bytes
        return size + (size if kept else 0) + (0 if self._suits_editing(kept) else kept)

    def join(self, frames: Sequence[Path]) -> None:
        layout, chunk = self.layout, self.frame(frames[0]).chunk_shape()
        with h5py.File(self.scratch, "w", locking=False) as file:
            chunks = (1, 1, *chunk)[-len(layout.stored_shape) :]
            array = file.create_dataset(self.dataset, layout.stored_shape, layout.dtype, chunks=chunks)
            array.attrs.update(hdf5_attributes(layout))
            for time, frame in enumerate(map(self.frame, frames)):
                for channel, box, voxels in frame.pieces(layout.wanted):
                    array[*(time, channel)[: array.ndim - 3], *box.slices] = voxels
                advance("Joining frames", time + 1, len(frames))
            file.flush()  # Closing would swallow an error.

    def publish(self) -> None:
        if not (kept := self._bytes_to_keep()):
            replace_file(self.scratch, self.target)
            return
        release_arrays(self.target, self.dataset)
        # A reader keeps the file that it opened if a copy replaces it. A copy would not reach the file's other names.
        is_in_place = self._suits_editing(kept) and (self.target.stat().st_nlink > 1 or not self._has_readers())
        with self.target.open("r+b") as held:
            with reading(str(self.target)):
                lock_as_hdf5_does(held)
            if is_in_place:
                with suppress(CannotEditInPlace):
                    self._add(held.fileno(), end_of_data(held.fileno())).commit(self.folder.with_name(_REDO_LOG))
                    return
            require_space(self.target, kept + self.layout.wanted_bytes, f"Adding to {self.target}")
            merged = Path(shutil.copyfile(self.target, self.folder / "merged"))
            try:
                with merged.open("r+b") as copy:
                    self._add(copy.fileno(), 0)
                if WINDOWS:
                    held.close()
                replace_file(merged, self.target)
            finally:
                merged.unlink(missing_ok=True)

    def recover(self) -> None:
        super().recover()
        redo(self.target, self.folder.with_name(_REDO_LOG))

    def _suits_editing(self, kept: int) -> bool:
        """Tell whether a file of `kept` bytes is better edited in place than copied."""
        is_large = kept > _WORTH_COPYING * self.layout.wanted_bytes
        return CAN_EDIT_IN_PLACE and (is_large or (kept > 0 and self.target.stat().st_nlink > 1))

    def _add(self, handle: int, kept: int) -> InPlaceEdit:
        """Copy the result into an open HDF5 file. Changes to its first `kept` bytes wait for the edit's `commit`."""
        edit = InPlaceEdit(handle, kept)
        try:
            with h5py.File(edit, "r+") as file, h5py.File(self.scratch, "r", locking=False) as blocks:
                # While the dataset that is replaced stays open, HDF5 does not write the new one over it.
                replaced = file.get(self.dataset) if kept else None
                if self.dataset in file:
                    del file[self.dataset]
                file.copy(blocks[self.dataset], self.dataset)
                file.flush()
                del replaced
        finally:
            edit.check()
        return edit

    def _has_readers(self) -> bool:
        """Tell whether this or another program has the existing file open."""
        with self._target() as file:
            if h5py.h5f.get_obj_count(file.id) > 1:  # This process's own, which show even where there are no locks.
                return True
        try:
            with self.target.open("r+b") as held:
                lock_as_hdf5_does(held, exclusive=True)
        except BlockingIOError:
            return True
        return False

    @contextmanager
    def _target(self) -> Iterator[h5py.File]:
        """Open the existing file for reading, unless something has it open for writing."""
        with reading(str(self.target)), self.target.open("rb") as held:
            lock_as_hdf5_does(held)
            if not h5py.is_hdf5(self.target):
                raise InputError(f"{self.target} exists, and is not an HDF5 file. Remove it or choose another output.")
            file = open_hdf5(self.target)
        with file:
            yield file

    def _has_content(self) -> bool:
        return self.target.exists() and self.target.stat().st_size > 0

    def _bytes_to_keep(self) -> int:
        """Return the size of the existing file, or 0 if it holds nothing but the dataset to replace."""
        if not self._has_content():
            return 0
        with self._target() as file:
            is_alone = len(file) <= 1 and set(file) <= {self.dataset} and not file.attrs and not file.userblock_size
        return 0 if is_alone else self.target.stat().st_size
