"""The life of a result: checks, a lock, a scratch folder beside the target, and the final rename."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ...engine.errors import InputError
from ...engine.progress import log
from ..box import Box, triple
from ..formats import format_named, split_address
from ..volume import Volume
from .disk import sync
from .hdf5 import Hdf5Writer
from .journal import Journal
from .layout import Layout, Spread, Writer, in_turn
from .stacks import NiftiWriter, TiffWriter


@dataclass(frozen=True)
class Output:
    pending: list[Box]  # The blocks still to be written, x fastest. Empty if the result is already there.
    store: Callable[[Box, np.ndarray], None]  # One thread at a time, or if `shared` any number of processes.
    record: Callable[[Box, int], None]  # Logs a block as finished, with its input's checksum. If not stored, it is 0.
    folder: Path  # For the caller's own scratch files. It outlives a kill, and goes when the result is in place.
    array: np.ndarray | None = None  # The result's region, if there is no file.
    layer: int = 1  # Storing is quickest between multiples of this along z.

    def write(self, box: Box, voxels: np.ndarray) -> None:
        """Takes each pending block once, in any order."""
        self.store(box, voxels)
        self.record(box, 0)


@contextmanager
def open_output(
    address: str | os.PathLike | None,
    layout: Layout,
    job: Mapping[str, Any],
    inputs: Sequence[Volume | Path | str] = (),
    overwrite: bool = False,
    shared: bool = False,
    spread: Spread = in_turn,
    checksum: Callable[[Box], int] | None = None,
) -> Iterator[Output]:
    """Start, resume or recognise the result at `FILE` or `FILE:/DATASET`.

    `job` holds all that decides the result, under names that a message can use ("model", "input", "threshold").
    `inputs` are volumes, or the addresses of files, that the result must never replace.
    With `shared`, blocks are fitted to whole chunks, so that each chunk has one writer. `spread` builds a pyramid.
    `checksum` reads a block's input. If a run stopped at bad input that has since been mended, it tells which of
    the finished blocks still hold.
    """
    if shared and (address is None or format_named(split_address(address)[0]) != "omezarr"):
        raise InputError("Workers write side by side, which only OME-Zarr allows. End the output's name in .zarr.")
    if address is None:
        array = np.zeros((*layout.shape[:-3], *layout.wanted.shape), layout.dtype)

        def store(box: Box, voxels: np.ndarray) -> None:
            array[..., *box.relative_to(layout.wanted).slices] = voxels

        with TemporaryDirectory(prefix="znn-") as folder:
            yield Output(list(layout.blocks()), store, lambda *_: None, Path(folder), array)
        return
    described = {**job, "shape": layout.shape, "output type": np.dtype(layout.dtype), "voxel size": layout.voxel_size}
    job = {name: str(value) for name, value in (described | {"region": layout.wanted}).items()}
    stamp = _digest(json.dumps(job, sort_keys=True))
    attributes = {name: np.asarray(value).tolist() for name, value in layout.attributes.items() if value is not None}
    writer = _writer(address, replace(layout, attributes=attributes | {"znn_job": stamp}))
    _spare(writer, inputs)
    with _writing(writer.target), _locked(writer.folder.parent, writer.target):
        if _is_finished(writer, address, overwrite):
            log.info("%s is already finished. --overwrite computes it again.", address)
            if Journal(writer.folder / "log").job in (job, {}):
                _discard(writer.folder)
            yield Output([], writer.write, lambda *_: None, writer.folder / "work")
            return
        journal = _resume(writer, job, address, overwrite, checksum)
        grid = _on_chunks(layout, writer) if shared else layout
        try:
            yield Output(
                [box for box in grid.blocks() if not journal.covers(box)],
                partial(_store, writer),
                lambda box, seen: journal.record(grid.cells(box), seen),
                writer.folder / "work",
                layer=writer.grain()[0],
            )
        except InputError:
            journal.note_bad_input()
            raise
        finally:
            if not _has_work(writer, journal):
                _discard(writer.folder)
        if not all(map(journal.covers, grid.blocks())):
            raise RuntimeError(f"Some blocks of {address} were never written.")
        writer.complete(spread)
        if not _is_finished(writer, address, overwrite):  # Its place may have been taken meanwhile.
            writer.publish()
            sync(writer.target.parent)
        _discard(writer.folder)


def disk_needed(address: str | os.PathLike, layout: Layout) -> tuple[int, int]:
    """The bytes of disk that a result takes at its peak, if nothing compresses, and those that are free."""
    writer = _writer(address, layout)
    return writer.room(), _free(writer.target)


def _free(target: Path) -> int:
    return shutil.disk_usage(next(folder for folder in target.parents if folder.exists())).free


def _store(writer: Writer, box: Box, voxels: np.ndarray) -> None:
    writer.write(box, voxels.reshape(*writer.layout.shape[:-3], *box.shape))


def _on_chunks(layout: Layout, writer: Writer) -> Layout:
    """With blocks of whole chunks. Those were fixed by the first run, whose blocks may have had another shape."""
    grain = writer.grain()
    cells = layout.wanted.snap(grain)
    axes = zip(layout.block, grain, layout.wanted.shape, cells.shape, strict=True)
    block = triple(whole if side >= length else max(side // step, 1) * step for side, step, length, whole in axes)
    return replace(layout, block=block, origin=cells.start)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _writer(address: str | os.PathLike, layout: Layout) -> Writer:
    path, dataset = split_address(address)
    name = format_named(path)
    kinds: dict[str | None, type[Writer]] = {"hdf5": Hdf5Writer, "tiff": TiffWriter, "nifti": NiftiWriter}
    if name == "omezarr":
        from .omezarr import ZarrWriter

        kinds[name] = ZarrWriter
    if name not in kinds or path.suffix == ".mat":
        raise InputError(
            f"Cannot tell how to write {path}. End its name in .h5, .zarr, .tif, .ome.tif, .nii or .nii.gz."
        )
    if dataset and name != "hdf5":
        raise InputError(f"Only an HDF5 output has named datasets. Leave ':/{dataset}' out of {address}.")
    if path.is_dir() and name != "omezarr":
        raise InputError(f"{path} is a folder. Choose another name for the output.")
    target = path.resolve()
    return kinds[name](target, dataset, Path(f"{target}.partial") / _digest(dataset or "main")[:8], layout)


def _spare(writer: Writer, inputs: Sequence[Volume | Path | str]) -> None:
    """Refuse an output that is an input, holds one, or lies inside one."""
    for each in inputs:
        path, dataset = (each.path, each.dataset) if isinstance(each, Volume) else split_address(each)
        if path is None or not path.exists():
            continue
        path, target = path.resolve(), writer.target
        if target.exists() and target.samefile(path):
            clashes = not (dataset and isinstance(writer, Hdf5Writer)) or writer.is_same(dataset)
        else:
            is_section = isinstance(writer, TiffWriter) and target.parent == path
            clashes = is_section or path.is_relative_to(target)
        if clashes:
            raise InputError(f"Writing {target} would change {path}, which is an input. Choose another output.")


def _is_finished(writer: Writer, address: str | os.PathLike, overwrite: bool) -> bool:
    """Whether this very result is in place. Anything else there is an error, unless it may be overwritten."""
    existing = writer.existing()
    if existing is not None and not overwrite:
        if existing.get("znn_job") == writer.layout.attributes["znn_job"]:
            return True
        raise InputError(
            f"{address} already exists, and is not the result of this command with these inputs. "
            "Choose another output, or replace it with --overwrite."
        )
    if writer.target.exists() and not os.access(writer.target, os.W_OK):
        raise InputError(f"{writer.target} is read-only. Choose another output, or make it writable.")
    return False


def _resume(
    writer: Writer,
    job: Mapping[str, str],
    address: str | os.PathLike,
    overwrite: bool,
    checksum: Callable[[Box], int] | None,
) -> Journal:
    """The journal of this job's earlier run, or else of a new, empty result."""
    journal = Journal(writer.folder / "log")
    changed = [name for name in {**journal.job, **job} if journal.job.get(name) != job.get(name)]
    has_work = _has_work(writer, journal)
    if has_work and changed == ["input"] and journal.met_bad_input and checksum:
        log.info("The input of %s has been changed. Reading it again, to see which blocks still hold.", address)
        if kept := journal.unchanged(lambda cell: checksum(cell.intersect(writer.layout.wanted))):
            writer.restamp()
            journal, changed = journal.replaced(job, kept), []
    if has_work and changed and not overwrite:
        raise InputError(
            f"{address} was begun with another {' and '.join(changed)}, and is not finished. Repeat that command to "
            "finish it, or start afresh with --overwrite."
        )
    room = writer.room()
    if has_work and not changed:
        log.info("Resuming %s: its finished blocks are kept.", address)
        return journal
    _discard(writer.folder)
    free = _free(writer.target)
    if room > free:
        raise InputError(
            f"{address} needs {room / 1e9:.3g} GB of disk space, but only {free / 1e9:.3g} GB is free. "
            "Make room, or write to another disk."
        )
    (writer.folder / "work").mkdir(parents=True)
    writer.create()
    journal.begin(job)
    return journal


def _has_work(writer: Writer, journal: Journal) -> bool:
    is_begun = bool(journal.job) and (writer.folder / "blocks").exists()
    return is_begun and (journal.has_blocks or any((writer.folder / "work").iterdir()))


def _discard(folder: Path) -> None:
    """Remove a scratch folder. The log goes first, so that no kill leaves a log without its blocks."""
    (folder / "log").unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, target: Path) -> Iterator[None]:
    """Be the only command that writes `target`. The system drops the lock when its process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "lock"
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock.fileno()), path.stat()):  # Its last holder has just removed it.
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise InputError(f"{target} is locked: another command is writing it. Wait for that to end.") from None
        try:
            yield
        finally:
            path.unlink()
            with suppress(OSError):  # It stays while it holds unfinished work.
                folder.rmdir()


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(
            f"Cannot write {target}: {cause}. Mend that and repeat the command; finished blocks are kept."
        ) from error
