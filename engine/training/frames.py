"""A labelled time-lapse, as one labelled volume for each frame."""

from collections.abc import Sequence
from os import fspath
from typing import Any

from ...datasets.frames import Located
from ...datasets.predictions import distinct
from ...datasets.series import Member, Partner, SeriesFile
from ...datasets.volume import open_volume
from ..base.progress import log
from .config import Config, Labelled


def by_frame(entries: Sequence[Labelled], config: Config) -> list[Labelled]:
    """Replace each time-lapse by its labelled frames. Other entries stay as they are."""
    return [frame for entry in entries for frame in _frames(entry, config)]


def as_addresses(entry: Labelled) -> Labelled:
    """Return an entry in which each frame of a file is its address, so that a later run can open it again."""
    return Labelled(**{key: _each(value, _address) for key, value in vars(entry).items()})


def _frames(entry: Labelled, config: Config) -> list[Labelled]:
    images: list[Any] = []
    _each(entry.image, images.append)
    partners = {f"image {number}": Partner(image, config.axes, True) for number, image in enumerate(images[1:], 2)}
    partners |= {"label": Partner(entry.label), "mask": Partner(entry.mask, may_be_shared=True)}
    members = SeriesFile(images[0], partners, config.axes).members()
    if getattr(members[0].source, "frame", None) is None:
        return [entry]
    frames = [_entry(entry, member) for member in members]
    labelled = [frame for frame in frames if len(_values(frame.label)) != 1 and _values(frame.mask) != {0}] or frames
    if len(labelled) < len(frames):
        log.info(f"{len(labelled)} of its {len(frames)} frames have labels. The blank ones are left out.")
    return labelled


def _entry(entry: Labelled, member: Member) -> Labelled:
    *others, label, mask = member.partners.values()
    images = iter([member.source, *others])
    return Labelled(**vars(entry) | {"image": _each(entry.image, lambda _: next(images)), "label": label, "mask": mask})


def _values(source: Any) -> set:
    """Return the first few values of a time-lapse's frame, and none for any other source."""
    return distinct(open_volume(source), 1) if isinstance(source, Located) else set()


def _each(sources: Any, change: Any) -> Any:
    """Apply a function to a source, or to each in a list or table of them."""
    if isinstance(sources, dict):
        return {name: _each(item, change) for name, item in sources.items()}
    return [_each(item, change) for item in sources] if isinstance(sources, list) else change(sources)


def _address(source: Any) -> Any:
    return fspath(source) if isinstance(source, Located) and source.path else source
