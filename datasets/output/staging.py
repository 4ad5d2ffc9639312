"""The life of a result: checks, a lock, a scratch folder beside the target, and the final rename."""

import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ...engine.base.block_loop import MapUnordered, in_turn
from ...engine.base.files import free_space, require_space
from ...engine.base.locks import locked
from ...engine.base.progress import log
from ...engine.errors import InputError
from ..box import Box
from ..fingerprint import Watch
from ..frames import FRAME
from ..volume import Volume
from .existing import is_in_place
from .identity import Identity, identity, in_terms_of_0_3, stamp
from .journal import Journal
from .layout import Layout
from .protection import Inputs
from .result import Output
from .resuming import Rereading, check_blocks, discard, noting_faults, reconcile, resume
from .writer import Writer, make_writer

# A result is read back before it is put in place if that takes no time, or if a scratch purge may have met it.
_QUICKLY_READ = 16 << 20  # Bytes.
_LONG_RUN = 3600  # Seconds.


@contextmanager
def open_output(
    address: str | os.PathLike | None,
    layout: Layout,
    job: Mapping[str, Any],
    inputs: Sequence[Volume | Path | str] = (),
    overwrite: bool = False,
    shared: bool = False,
    map_unordered: MapUnordered = in_turn,
    rereading: Rereading | None = None,
    watch: Watch | None = None,
) -> Iterator[Output]:
    """Start, resume or recognise the result at `FILE` or `FILE:/DATASET`.

    `job` holds all that decides the result, under names that a message can use ("model", "input", "threshold").
    `inputs` are volumes, or the paths of files, that the result must never replace.
    With `shared`, blocks are fitted to whole chunks, so that each chunk has one writer.
    `map_unordered` checks an earlier run's blocks and builds a pyramid.
    With `rereading`, blocks outlast a change to the input that does not touch them.
    If `watch` sees an input change, the run stops and no result is put in place.
    """
    if shared and (address is None or not make_writer(address, layout).is_shareable):
        raise InputError(
            "Workers write side by side, which only OME-Zarr and precomputed allow. End the output's name in .zarr."
        )
    watch = watch or Watch({})
    if address is None:
        with _in_memory(layout, map_unordered) as output:
            yield output
        watch.check(shared, is_final=True)
        return
    job = identity(job, layout)
    writer = stamped_writer(address, layout, job)
    with claimed(writer, inputs):
        if is_in_place(writer, job, overwrite, inputs):
            log.info("%s is already finished. --overwrite computes it again.", address)
            if Journal(writer.folder / "log").job in (job, in_terms_of_0_3(job), {}):
                discard(writer.folder)
            yield Output([], writer.store, lambda *_: None, writer.work)
            return
        began, room = time.monotonic(), writer.room()
        resumed = resume(writer, job, overwrite, map_unordered, rereading)
        journal = resumed or _start(writer, job, room)
        chunk = writer.chunk_shape()
        grid = layout.on_chunks(chunk) if shared else layout
        blocks = list(grid.blocks())

        def record(block: Box, input_checksum: int, output_checksum: int) -> None:
            watch.check(shared)
            if resumed:
                reconcile(writer, journal, grid.cells(block), output_checksum)
            journal.record(grid.cells(block), output_checksum % 2**64, input_checksum)

        finished = frozenset(filter(journal.covers, blocks))
        with noting_faults(writer, journal, watch, shared, rereading):
            yield Output(blocks, writer.store, record, writer.work, None, chunk[0], finished, shared, map_unordered)
        if not all(map(journal.covers, blocks)):
            raise RuntimeError(f"Some blocks of {address} were never written.")
        is_small = layout.wanted.size * layout.nbytes <= _QUICKLY_READ * layout.box.size
        if is_small or time.monotonic() - began > _LONG_RUN:
            check_blocks(writer, journal, map_unordered)
        writer.complete(map_unordered)
        if not is_in_place(writer, job, overwrite, inputs):  # Its place may have been taken meanwhile.
            writer.publish()
        discard(writer.folder)


def disk_needed(address: str | os.PathLike, layout: Layout) -> tuple[int, int]:
    """Return the bytes of disk that a result takes at its peak, if nothing compresses, and those that are free."""
    writer = make_writer(address, layout)
    return room_needed(writer), free_space(writer.target)


def room_needed(writer: Writer) -> int:
    """Return the bytes of disk that a result takes at its peak. A time-lapse's frames count twice: apart and joined."""
    if not writer.layout.time:
        return writer.room()
    if not writer.frame_suffix:
        raise InputError(
            f"{writer.address} cannot have a time axis. Write .h5, .zarr, .tif or .nii.gz on a disk. For a file for "
            f"each frame, end the input in {FRAME}* and put a * in the output's name, both in quotes."
        )
    return writer.room() + writer.layout.wanted_bytes


@contextmanager
def _in_memory(layout: Layout, map_unordered: MapUnordered) -> Iterator[Output]:
    """Yield a result that is an array, and so is neither journalled nor resumed."""
    array = np.zeros((*layout.shape[:-3], *layout.wanted.shape), layout.dtype)

    def store(box: Box, voxels: np.ndarray) -> int:
        array[..., *box.relative_to(layout.wanted).slices] = voxels
        return 0

    with TemporaryDirectory(prefix="znn-") as folder:
        yield Output(list(layout.blocks()), store, lambda *_: None, Path(folder), array, map_unordered=map_unordered)


def stamped_writer(address: str | os.PathLike, layout: Layout, job: Identity) -> Writer:
    """Return the writer of a result, which will carry the layout's attributes as plain values, and the job's stamp."""
    attributes = {name: np.asarray(value).tolist() for name, value in layout.attributes.items() if value is not None}
    return make_writer(address, replace(layout, attributes=attributes | {"znn_job": stamp(job)}))


def make_folder(writer: Writer, room: int) -> None:
    """Give a writer an empty scratch folder, if the disk has `room` bytes free."""
    discard(writer.folder)
    require_space(writer.target, room, writer.address)
    is_private = writer.target.exists() and not writer.target.stat().st_mode & stat.S_IROTH
    writer.folder.mkdir(0o700 if is_private else 0o777)


def _start(writer: Writer, job: Identity, room: int) -> Journal:
    """Make an empty result and return its journal."""
    make_folder(writer, room)
    writer.work.mkdir()
    writer.create()
    return Journal(writer.folder / "log").begin(job)


@contextmanager
def claimed(writer: Writer, inputs: Sequence[Volume | Path | str]) -> Iterator[None]:
    """Be the only command that writes the target, which must be no input. An `OSError` becomes an `InputError`."""
    folder, busy = (
        writer.folder.parent,
        f"{writer.place} is locked: another command is writing it. Wait for that to end.",
    )
    try:
        Inputs(inputs).protect_from(writer.address)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with locked(folder / "lock", busy), writer.claimed(busy):
                yield
        finally:
            with suppress(OSError):  # It stays while it holds unfinished work, or another command's lock.
                folder.rmdir()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(
            f"Cannot write {writer.target}: {cause}. Mend that and repeat the command; finished blocks are kept."
        ) from error
