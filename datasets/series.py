"""Many volumes: the files of a pattern or a list, the pictures in a folder, and the frames of a time-lapse.

Every command walks through them in the same way, and is handed one volume at a time with those that belong to it:

    for file in series_files(predictions, {"truth": Partner(truth)}, axes):
        map_members(lambda member: score(member.source, member.partners["truth"]), file.members())
"""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

from ..engine.base.options import parse_value
from ..engine.base.progress import advance, filtered, log
from ..engine.base.shared_options import PathName, Shaped
from ..engine.errors import InputError
from .folders import is_one_volume, volumes_in
from .formats import split_address, split_suffix
from .frames import FRAME, Located, TimeAxis, frame_suffix, located, split_frame
from .points.tables import is_point_table
from .stores.url import is_url, public
from .volume import Volume
from .wildcard import expand

Item = TypeVar("Item")


@dataclass(frozen=True)
class Partner:
    """A volume that goes with another, as a label, a truth or a mask does."""

    source: Any  # None if it was not given.
    axes: str | None = None
    may_be_shared: bool = False  # Whether one volume may serve all files, or all frames.


@dataclass(frozen=True)
class Member:
    """One volume of a series, with its partners. `open_volume` takes each of them."""

    source: Any
    partners: dict[str, Any]
    file: str = ""  # The address of its file, if several files were asked for.
    frame: int | None = None  # Counted from 0, if a whole time-lapse was asked for.
    time: TimeAxis | None = None  # Of that time-lapse.

    @property
    def place(self) -> dict[str, Any]:
        """The cells that tell its row of a table from the others: `file`, `frame` and `time_s`, where they apply."""
        seconds = self.time and self.time.seconds(self.frame or 0)
        cells = {"file": self.file or None, "frame": self.frame, "time_s": seconds}
        return {name: value for name, value in cells.items() if value is not None}


@dataclass(frozen=True)
class SeriesFile:
    """A file or an array of a series, with its partners. Nothing of it is held open."""

    source: Any
    partners: Mapping[str, Partner]
    axes: str | None = None
    text: str = ""  # What a pattern's wildcards stand for in its address.
    name: str = ""  # Its address, if several files were asked for.
    stem: str | None = None  # The name for its result in a folder, if that is not its own.

    def members(self, is_quiet: bool = False) -> list[Member]:
        """Open the file, and return its one volume or each of its frames. Unless `is_quiet`, frames are announced."""
        partners = {role: partner.source for role, partner in self.partners.items()}
        if not _may_have_frames(self.source):
            return [Member(self.source, partners, self.name)]
        lead = located(self.source)
        if not (time := lead.time_axis(self.axes)):
            return [Member(lead if isinstance(self.source, str | PathLike) else self.source, partners, self.name)]
        moving = {role: _in_step(role, partner, lead, time, self.axes) for role, partner in self.partners.items()}

        def at(frame: int) -> Member:
            picked = {role: each.at(frame) if each.frame is None else each for role, each in moving.items() if each}
            return Member(lead.at(frame), partners | picked, self.name)

        if lead.frame is not None:
            return [at(lead.frame)]
        if not is_quiet:
            log.info(
                f"{lead.name} is a time-lapse of {time.frames:,} frames, which are taken one by one. If that axis is "
                "really z or channels, say so with --axes."
            )
        return [replace(at(frame), frame=frame, time=time) for frame in range(time.frames)]


def series_files(
    sources: Any, partners: Mapping[str, Partner], axes: str | None = None, folders_are_stacks: bool = False
) -> list[SeriesFile]:
    """List the files that an address, a pattern, a folder or a list of them names, each with its partners.

    `partners` are named as messages should name them. Patterns pair by the text that `*` stands for, and otherwise
    files pair by name. An array or an open volume is one file. A folder is one too if its `axes` have z or t.
    """
    if isinstance(sources, Shaped | Located):
        return [SeriesFile(sources, partners, axes)]
    given = [sources] if isinstance(sources, str | PathLike) else sources
    addresses = [fspath(parse_value("volumes", PathName, each)) for each in given]
    opens_folders = not (
        folders_are_stacks or {"t", "z"} & {*(axes or "").lower()} or any(map(_is_one, partners.values()))
    )
    found = [pair for address in addresses for pair in _listed(address, opens_folders, axes).items()]
    if not found:
        raise InputError("The list of volumes is empty. Give at least one.")
    is_single = [address for _, address in found] == [public(addresses[0])]
    columns = {role: _matched(role, partner, found, is_single) for role, partner in partners.items()}
    return [
        SeriesFile(
            address, {role: each[row] for role, each in columns.items()}, axes, text, "" if is_single else address
        )
        for row, (text, address) in enumerate(found)
    ]


def _is_one(partner: Partner) -> bool:
    """Tell whether a partner can belong to only one volume, being an array or a file."""
    if partner.source is None or partner.may_be_shared:
        return False
    address = fspath(partner.source) if isinstance(partner.source, str | PathLike) else ""
    return "*" not in address and not os.path.isdir(os.path.expanduser(address))


def _listed(address: str, opens_folders: bool, axes: str | None, is_partner: bool = False) -> dict[str, str]:
    """Return the files that one address names, by the text that its wildcards stand for, or else by their names."""
    if address.endswith(f"{FRAME}*"):
        files = expand(address.removesuffix(f"{FRAME}*")).items()
        counts = {(text, file): (located(file).time_axis(axes) or TimeAxis(1)).frames for text, file in files}
        return {
            f"{text}{'_' * bool(text)}{frame:0{len(str(count - 1))}}": file + frame_suffix(frame)
            for (text, file), count in counts.items()
            for frame in range(count)
        }
    address, frame = split_frame(address)
    found = expand(address)
    if opens_folders and "" in found and frame is None and not is_url(address):
        files_inside = volumes_in(Path(os.path.expanduser(address)))
        if files_inside and (is_partner or not is_one_volume(files_inside)):
            stems = [stem_of(str(file)) for file in files_inside]
            names = stems if len({*stems}) == len(stems) else [file.name for file in files_inside]
            return dict(zip(names, map(str, files_inside), strict=True))
    return {text: file + frame_suffix(frame) for text, file in found.items()}


def _matched(role: str, partner: Partner, found: list[tuple[str, str]], is_single: bool) -> list[Partner]:
    """Return the partner of each file, given as its wildcards' text and its address."""
    source = partner.source
    is_address = isinstance(source, str | PathLike)
    if source is None or (is_single and not (is_address and "*" in fspath(source))):
        return [partner] * len(found)
    others = _listed(fspath(source), True, partner.axes, is_partner=True) if is_address else {"": source}
    if partner.may_be_shared and len(others) != len(found) and is_address:  # A folder may be one mask's sections.
        others = _listed(fspath(source), True, partner.axes)
    if list(others) == [""]:
        if len(found) > 1 and not partner.may_be_shared:
            raise InputError(
                f"There are {len(found)} volumes, but one {role}. Give a pattern in quotes or a folder for both. If "
                "the files are the sections of one volume, give their folder."
            )
        return [partner] * len(found)
    by_text = {row: others[text] for row, (text, _) in enumerate(found) if text in others}
    matches = max(by_text, _by_name(found, others), key=len)
    if orphan := next((address for row, (_, address) in enumerate(found) if row not in matches), None):
        raise InputError(
            f"{orphan} has no {role} among {source}. Add it, or give both as patterns in quotes, in which * stands "
            "for the same text."
        )
    if not partner.may_be_shared and (unused := sorted({*others.values()} - {*matches.values()})):
        log.warning(f"{len(unused)} file(s) of {source} belong to no volume and are left out, as {unused[0]}.")
    return [replace(partner, source=matches[row]) for row in range(len(found))]


def _by_name(found: list[tuple[str, str]], others: Mapping[str, str]) -> dict[int, str]:
    """Pair files whose names are the same, or differ only in a word that all of one side begin or end with."""
    own, theirs = [stem_of(address) for _, address in found], list(map(stem_of, others.values()))
    pairings: list[dict[int, str]] = [{}]
    for mine, keys in ((a, b) for a in (own, _without_affixes(own)) for b in (theirs, _without_affixes(theirs))):
        if len({*mine}) == len(mine) and len({*keys}) == len(keys):
            by_key = dict(zip(keys, others.values(), strict=True))
            pairings.append({row: by_key[key] for row, key in enumerate(mine) if key in by_key})
    return max(pairings, key=len)


def _without_affixes(names: list[str]) -> list[str]:
    """Remove the words, but no digits, with which all names begin and end: `mask_07_gt` becomes `07`."""
    words = [re.findall(r"\d+|[^\W\d_]+|.", name, re.DOTALL) for name in names]
    for end in (0, -1):
        while all(each[1:] and each[end] == words[0][end] and not each[end].isdigit() for each in words):
            words = [each[1:] if end == 0 else each[:-1] for each in words]
    return list(map("".join, words))


def stem_of(address: str) -> str:
    """Return a volume's name without folder or suffix, and with its dataset and its frame, if it has them."""
    address, frame = split_frame(address)
    path, dataset = split_address(address)
    parts = [split_suffix(path)[0], *(dataset.split("/") if dataset else ()), *([] if frame is None else [f"t{frame}"])]
    return "_".join(parts)


def _may_have_frames(source: Any) -> bool:
    """Tell whether a source is a file or an array, and not absent, an open volume or a table of points."""
    return not (source is None or isinstance(source, Volume) or is_point_table(source))


def _in_step(role: str, partner: Partner, lead: Located, time: TimeAxis, axes: str | None) -> Located | None:
    """Open a time-lapse's partner and check that it has as many frames. Return None for one without a time axis."""
    if partner.source is None:
        return None
    other = located(partner.source) if _may_have_frames(partner.source) else None
    if other and not (partner.axes or other.time_axis(None)):
        other = replace(other, axes=_axes_over_time(other, lead.lengths(axes)))
    own = other and other.time_axis(partner.axes)
    is_moving = bool(other and own and other.frame is None)
    if own and own.frames == time.frames if is_moving else partner.may_be_shared or lead.frame is not None:
        return other if own else None
    raise InputError(
        f"{lead.name} has {time.frames} time points, but its {role} has {own.frames if own and is_moving else 1}. "
        f"Give one with as many, or pick a frame, as in {lead.name}{FRAME}0. If that axis is really z or channels, "
        "say so with --axes."
    )


def _axes_over_time(partner: Located, lengths: Mapping[str, int]) -> str | None:
    """Return the axes of a partner that names no time axis, if it has the time-lapse's shape, channels aside.

    A paint program saves the labels of a 2D time-lapse as a plain stack, and NumPy names no axes at all.
    """
    wanted = {axis: length for axis, length in lengths.items() if length > 1}
    for order in ([axis for axis in "tzyx" if axis in wanted], [axis for axis in wanted if axis != "c"], list(wanted)):
        shape, letters = partner.stored.array.shape, iter(order)
        if [length for length in shape if length > 1] == [wanted[axis] for axis in order]:
            return "".join(next(letters) if length > 1 else "1" for length in shape)
    return None


def map_members(work: Callable[[Member], Item], members: Sequence[Member]) -> list[Item]:
    """Do the work on each of a file's members. Over frames, it shows progress, and each message only once."""
    if not members[0].time:
        return list(map(work, members))
    said: set[str] = set()
    results: list[Item] = []

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.INFO:
            return True
        message, count = record.getMessage(), len(said)
        said.add(re.sub(rf"{FRAME}\d+", "", message))
        if FRAME not in message:
            record.msg, record.args = f"Frame {members[len(results)].frame}: {message}", ()
        return len(said) > count

    with filtered(is_new):
        for member in members:
            results.append(work(member))
            advance("Frames", len(results), len(members))
    return results


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Return up to `most` evenly spread files or members, with the first and the last."""
    return [items[row] for row in dict.fromkeys(step * (len(items) - 1) // (most - 1) for step in range(most))]
