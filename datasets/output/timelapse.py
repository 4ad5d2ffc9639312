"""The result of a time-lapse. Each frame is a result of its own in the scratch folder, until all are joined."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...engine.base.files import require_space
from ...engine.base.journal import append_entry, read_entries
from ...engine.base.progress import filtered, log
from ...engine.base.shared_options import PathName
from ...engine.errors import InputError
from ..box import Box, sizes_text
from ..digests import files_digest, unfolded
from ..fingerprint import Watch
from ..frames import Located, located, split_frame
from ..series import Member, map_members
from ..volume import Volume, open_volume
from .existing import is_in_place
from .identity import Identity, identity, stamp
from .layout import Layout
from .resuming import begun_otherwise, discard
from .staging import claimed, make_folder, room_needed, stamped_writer
from .writer import Writer

_VOXELS = {"frames", "input", "prediction", "--mask"}  # The parts of an identity that change if an input is mended.


class VolumeJob(Protocol):
    """A command's work on one volume. Construction has planned it."""

    @property
    def layout(self) -> Layout:
        """The result that it will write."""

    @property
    def inputs(self) -> Sequence[Volume | Path]:
        """What the result must never replace."""

    def identity(self, out: PathName) -> Mapping[str, Any]:
        """Return all that decides the result at `out`, besides its layout."""

    def run(self, out: PathName | None, overwrite: bool) -> np.ndarray | None:
        """Write or resume the result, or return it."""


def write_frames(
    out: PathName, members: Sequence[Member], axes: str | None, job_for: Callable[[Member], VolumeJob], overwrite: bool
) -> None:
    """Start, resume or recognise the result of all frames of a time-lapse, which has the user's `axes`."""
    watch = Watch(_moving_inputs(members, axes))
    job = job_for(members[0])
    layout, inputs = replace(job.layout, time=members[0].time), job.inputs
    whole = identity({**job.identity(out), "frames": watch.fingerprints(out), "time axis": layout.time}, layout)
    del job  # Its frame's voxels go with it.
    writer = stamped_writer(out, layout, whole)
    room = room_needed(writer)
    with claimed(writer, inputs):
        if is_in_place(writer, whole, overwrite, inputs):
            log.info("%s is already finished. --overwrite computes it again.", out)
            if _Frames(writer, len(members)).job in (whole, {}):
                discard(writer.folder)
            return
        frames = _Frames(writer, len(members))
        frames.resume(whole, overwrite, room)
        with frames.working():
            map_members(lambda member: frames.make(member, job_for), members)
            watch.check(is_final=True)
        if not all(map(frames.is_whole, range(len(members)))):
            raise InputError(f"Finished frames of {out} were damaged or removed. Repeat the command to redo them.")
        writer.layout = _with_moving_mask(writer.layout, frames.paths[-1])
        discard(writer.scratch)
        writer.join(frames.paths)
        if not is_in_place(writer, whole, overwrite, inputs):  # Its place may have been taken meanwhile.
            writer.publish()
        discard(writer.folder)
    log.info(f"Wrote {out}: {sizes_text(layout.stored_shape)} ({','.join(layout.axes)}) {layout.dtype}.")


class _Frames:
    """The frames in a writer's scratch folder, with a journal of those that are finished."""

    def __init__(self, writer: Writer, count: int):
        self._writer, self._journal = writer, writer.folder / "log"
        self.paths = [writer.folder / "frames" / f"{frame}{writer.frame_suffix}" for frame in range(count)]
        self.job: Identity = {}  # Of the whole time-lapse, in the last run.
        self._finished: dict[int, dict[str, Any]] = {}
        self._met_fault = False
        for entry, is_whole in read_entries(self._journal):
            if is_whole:
                self._take(entry)

    def resume(self, job: Identity, overwrite: bool, room: int) -> None:
        """Keep what an earlier run has left, if it was this job or stopped at a fault in the input. Else start anew."""
        changed = [name for name in self.job | job if self.job.get(name) != job.get(name)]
        is_mended = self._met_fault and set(changed) <= _VOXELS
        if self.job and changed and not (is_mended or overwrite):
            raise begun_otherwise(self._writer.address, changed)
        if changed and not is_mended:
            self._finished.clear()
            make_folder(self._writer, room)
        else:
            log.info(f"Resuming {self._writer.address}: its finished frames are kept.")
            left = self._writer.layout.wanted_bytes * len(self._finished) // len(self.paths)
            require_space(self._writer.target, room - left, self._writer.address)
        self._append({"job": job})

    def make(self, member: Member, job_for: Callable[[Member], VolumeJob]) -> None:
        """Write a frame, unless it is there and was made from the same voxels."""
        frame = member.frame or 0
        path, before = self.paths[frame], self._finished[frame] if self.is_whole(frame) else {}
        if before.get("series") == stamp(self.job):
            return
        job = job_for(member)
        made_from = stamp(identity(job.identity(path), job.layout))
        if before.get("from") != made_from:
            if path.is_dir():  # A damaged store might not be recognised as a result, and then is never replaced.
                shutil.rmtree(path)
            elif path.exists():
                path.unlink()
            job.run(path, True)
        self._append({"frame": frame, "series": stamp(self.job), "from": made_from, "files": self._digest(frame)})

    def is_whole(self, frame: int) -> bool:
        """Tell whether a frame is finished, and its files are as they were then."""
        return (
            frame in self._finished
            and self.paths[frame].exists()
            and self._finished[frame]["files"] == self._digest(frame)
        )

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surround the work on the frames. It notes a fault in the input, and hides news of the scratch files."""

        def is_shown(record: logging.LogRecord) -> bool:
            return record.levelno != logging.INFO or str(self._writer.folder) not in record.getMessage()

        try:
            with filtered(is_shown):
                yield
        except InputError:
            self._append({"fault": True})
            raise
        finally:
            if not any(self.paths[0].parent.glob("*")):
                discard(self._writer.folder)

    def _digest(self, frame: int) -> str:
        return files_digest(unfolded([self.paths[frame]]))

    def _take(self, entry: dict[str, Any]) -> None:
        self.job = entry.get("job", self.job)
        self._met_fault |= "fault" in entry
        if "frame" in entry:
            self._finished[entry["frame"]] = entry

    def _append(self, entry: dict[str, Any]) -> None:
        append_entry(self._journal, entry)
        self._take(entry)


def _moving_inputs(members: Sequence[Member], axes: str | None) -> dict[str, Volume]:
    """Return the time-lapse, and each partner that moves with it, as one deep volume that can be watched."""
    first, last = members[0].partners, members[-1].partners
    roles = [role for role in first if isinstance(first[role], Located) and first[role] is not last[role]]
    partners = {role: _end_to_end([member.partners[role] for member in members], None) for role in roles}
    return {"input": _end_to_end([member.source for member in members], axes), **partners}


def _end_to_end(frames: Sequence[Located], axes: str | None) -> Volume:
    """Return frames as one volume, with each after the last along z."""
    first = open_volume(frames[0], axes)
    depth = first.shape[1]

    def fetch(box: Box) -> np.ndarray:
        parts = (cell.intersect(box) for cell in box.snap(first.box.shape).blocks(first.box.shape))
        places = ((part.start[0] // depth, part) for part in parts)
        voxels = [open_volume(frames[t], axes).fetch(part.shift((-t * depth, 0, 0))) for t, part in places]
        return np.concatenate(voxels, 1)

    return replace(first, shape=(first.shape[0], depth * len(frames), *first.shape[2:]), fetch=fetch)


def _with_moving_mask(layout: Layout, last_frame: Path) -> Layout:
    """Have the result name its mask's whole time-lapse, if each frame was made within another frame of that."""
    mask = layout.attributes.get("mask")
    if not mask or mask == located(last_frame).stored.attributes.get("mask"):
        return layout
    return replace(layout, attributes={**layout.attributes, "mask": split_frame(mask)[0]})
