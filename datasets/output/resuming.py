"""Deciding which of an earlier run's blocks still hold. Whatever is damaged or in doubt is computed again."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from ...engine.base.block_loop import MapUnordered, run_blocks
from ...engine.base.progress import log
from ...engine.errors import InputError
from ..box import Box
from ..fingerprint import Watch
from .identity import Identity, in_terms_of_0_3
from .journal import BAD_INPUT, CHANGING_INPUT, Checksums, Journal
from .writer import Writer


@dataclass(frozen=True)
class Rereading:
    """How a command finds out whether a finished block's input is still the same."""

    checksum: Callable[[Box], int]  # Reads a block's input, and gives the checksum that is logged with the block.
    is_chained: bool = False  # Each block depends on those before it, so all hold or none does.


def resume(
    writer: Writer, job: Identity, overwrite: bool, map_unordered: MapUnordered, rereading: Rereading | None
) -> Journal | None:
    """Return the journal of the blocks that an earlier run of this job has left whole, or None to start afresh."""
    journal, address = Journal(writer.folder / "log"), writer.address
    if not _has_work(writer, journal):
        return None
    expected = in_terms_of_0_3(job) if journal.is_unchecked else job
    changed = [name for name in journal.job | expected if journal.job.get(name) != expected.get(name)]
    cells = journal.cells
    is_mended = changed == ["input"] and bool(journal.faults)
    is_in_doubt = not changed and (CHANGING_INPUT in journal.faults or journal.is_unchecked)
    if rereading and (is_in_doubt or (is_mended and not rereading.is_chained)):
        log.info("Reading the input of %s again, to see which finished blocks still hold.", address)
        wanted = writer.layout.wanted
        cells = {cell: old for cell, old in cells.items() if rereading.checksum(cell.intersect(wanted)) == old.input}
        if rereading.is_chained and len(cells) < len(journal.cells):
            return None
        changed = [] if cells else changed
    if changed and (overwrite or (is_mended and CHANGING_INPUT in journal.faults)):
        return None
    if changed:
        raise begun_otherwise(address, changed)
    whole = _whole_cells(writer, cells, map_unordered)
    if len(whole) < len(cells):
        log.warning("%s: redoing %d finished block(s), found damaged or missing.", address, len(cells) - len(whole))
    if len(whole) < len(journal.cells):
        for path in writer.folder.glob("log?*"):
            path.unlink()
    writer.work.mkdir(exist_ok=True)
    _remove_damaged_archives(writer.work)
    log.info("Resuming %s: its finished blocks are kept.", address)
    return journal.replaced(job, whole)


def begun_otherwise(address: str, changed: Sequence[str]) -> InputError:
    """Return the error for an unfinished result whose job differed in these parts."""
    return InputError(
        f"{address} was begun with another {' and '.join(changed)}, and is not finished. Repeat that command to "
        "finish it, or start afresh with --overwrite."
    )


@contextmanager
def noting_faults(
    writer: Writer, journal: Journal, watch: Watch, shared: bool, rereading: Rereading | None
) -> Iterator[None]:
    """However the work on the blocks ends, keep what the next run can use, and log any fault of the input."""
    try:
        try:
            yield
        finally:
            watch.check(shared, is_final=True)
    except InputError:
        if watch.changed is None:
            journal.note_fault(BAD_INPUT)
        elif watch.changed == "input" and rereading and not rereading.is_chained:
            journal.note_fault(CHANGING_INPUT)
        else:  # Nothing tells which blocks were made from which version.
            discard(writer.folder)
        raise
    finally:
        if not _has_work(writer, journal):
            discard(writer.folder)


def reconcile(writer: Writer, journal: Journal, cell: Box, checksum: int) -> None:
    """Reconcile a block that was just finished, with this checksum, with what earlier runs have left in its place."""
    layout = writer.layout
    box = cell.intersect(layout.wanted)
    if not checksum and writer.stored_sum(box):  # It is all 0, so it may not have been stored.
        for part in box.blocks(writer.chunk_shape()):
            writer.write(part, np.zeros((*layout.shape[:-3], *part.shape), layout.dtype))
    for other, checksums in journal.overlapped(cell):  # Another tile shape rounds differently.
        journal.record(other, writer.stored_sum(other.intersect(layout.wanted)), checksums.input)


def check_blocks(writer: Writer, journal: Journal, map_unordered: MapUnordered) -> None:
    """Read all blocks back before a result is put in place, and stop if any has been damaged during the run."""
    logged = {cell.intersect(writer.layout.wanted): checksums.output for cell, checksums in journal.cells.items()}
    if run_blocks(None, writer.stored_sum, list(logged), map_unordered) != logged:
        raise InputError(
            f"Finished blocks of {writer.address} were damaged or removed during the run. "
            "Repeat the command to redo them."
        )


def _has_work(writer: Writer, journal: Journal) -> bool:
    """Tell whether the scratch folder holds anything that a later run could use."""
    return bool(journal.job and writer.scratch.exists() and (journal.cells or any(writer.work.glob("*"))))


def discard(folder: Path) -> None:
    """Remove a scratch folder. The journal goes first, so that no kill leaves one without its blocks."""
    _remove(folder / "log")
    _remove(folder)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _whole_cells(writer: Writer, cells: dict[Box, Checksums], map_unordered: MapUnordered) -> dict[Box, Checksums]:
    """Read the finished blocks back, and return those that are as they were written."""
    if not writer.reopen():
        _remove(writer.scratch)
        writer.create()
        return {}
    is_logged = all(checksums.output is not None for checksums in cells.values())
    sums = run_blocks("Checking finished blocks", partial(_read_back, writer, is_logged), list(cells), map_unordered)
    return {
        cell: Checksums(cells[cell].input, found)
        for cell, found in sums.items()
        if found is not None and cells[cell].output in (found, None)
    }


def _read_back(writer: Writer, is_logged: bool, cell: Box) -> int | None:
    """Return a block's checksum. With no logged one to compare it with, a blank piece may be a lost one: give None."""
    box = cell.intersect(writer.layout.wanted)
    if not is_logged and any(voxels is None or not voxels.any() for _, _, voxels in writer.pieces(box)):
        return None
    writer.repair(box)
    return writer.stored_sum(box)


def _remove_damaged_archives(folder: Path) -> None:
    """Remove each .zip or .npz file below a folder that fails its own checksums."""
    for path in (*folder.rglob("*.zip"), *folder.rglob("*.npz")):
        try:
            with ZipFile(path) as archive:
                # A damaged length in the table of contents turns the entries after it into a comment or extra field.
                is_whole = not any(b"PK\1\2" in entry.comment + entry.extra for entry in archive.infolist())
                is_whole = is_whole and bool(archive.namelist()) and archive.testzip() is None
        except Exception:  # `zipfile` raises all kinds over a damaged file.
            is_whole = False
        if not is_whole:
            log.warning("%s is damaged, and is computed again.", path)
            path.unlink()
