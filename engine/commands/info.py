"""Facts about whatever a user names: a volume, a network or a model."""

from contextlib import suppress
from os import PathLike, fspath
from os.path import expanduser
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

from ...datasets import description
from ...datasets.series import Member, series_files, spread
from ...datasets.volume import open_volume
from ...datasets.voxel_size import in_nanometres
from ..base.options import Chosen, checked
from ..base.shared_options import ReadingOptions, VolumeLike
from ..errors import InputError
from ..networks.formats import names_network
from ..networks.formats.unreadable import why_unreadable

_FRAMES_READ = 5  # Of a time-lapse, evenly spread.


class Description(TypedDict, total=False):
    """What `znn info --json` prints: the keys of a volume, or those of a network. Triples are z,y,x."""

    # A volume
    shape: list[int]  # c,z,y,x
    dtype: str
    voxel_size: list[float] | None  # In nm.
    spacing: list[float | None]
    origin: list[float] | None
    direction: list[list[float]] | None
    unit: str | None
    axes: str
    dataset: str | None
    sections_read: int
    is_sampled: bool
    intensities: list[dict[str, float | None]]
    not_finite: int
    label_kind: str | None
    label_count: int | None
    label_values: list[int] | None
    blank_sections: list[int]
    attributes: dict[str, Any]
    # A time-lapse or many files. The keys above are then those of the first volume.
    frames: int
    frame_interval: float | None  # In seconds.
    volumes: list["Description"]  # Each file, or some of its frames, with the next three keys where they apply.
    file: str
    frame: int
    time_s: float
    # A network
    inputs: dict[str, int]
    outputs: dict[str, int]
    field_of_view: list[int]
    stride: list[int]
    smallest_input: list[int]
    padded: bool
    recurrent: bool
    patch_statistics: bool
    parameters: int
    multiply_adds: int  # For each voxel.
    layers: list[dict[str, Any]]
    model: dict[str, Any]  # Only if it is trained.


@checked
def describe(subject: VolumeLike, **options: Unpack[ReadingOptions]) -> Description:
    """Describe a volume, or the network or model at a path, as `znn info` does."""
    chosen = Chosen(ReadingOptions, options)
    if not (isinstance(subject, str | PathLike) and names_network(subject)):
        try:
            return _describe_volumes(subject, chosen)
        except InputError:
            if reason := _why_no_model(subject):
                raise InputError(reason) from None
            raise
    if chosen.axes or chosen.channels:
        raise InputError(f"{subject} is a network, and --axes and --channels are for volumes. Leave them out.")
    from ..networks.summary import summarize  # Volumes need not wait for the engine's import.

    return cast(Description, summarize(fspath(subject), chosen.voxel_size and in_nanometres(chosen.voxel_size)))


def _why_no_model(subject: VolumeLike) -> str | None:
    """Return what to do with a path that is no volume, if it holds another tool's weights."""
    with suppress(InputError, OSError):
        if isinstance(subject, str | PathLike):
            return why_unreadable(Path(expanduser(subject)))
    return None


def _describe_volumes(subject: VolumeLike, chosen: Chosen) -> Description:
    def facts(member: Member) -> Description:
        time = {"frames": member.time.frames, "frame_interval": member.time.interval} if member.time else {}
        return cast(Description, member.place | description.describe(open_volume(member.source, **vars(chosen))) | time)

    files = series_files(subject, {}, chosen.axes)
    rows = [facts(member) for file in files for member in spread(file.members(is_quiet=True), _FRAMES_READ)]
    return {**rows[0], "volumes": rows} if files[0].name or "frames" in rows[0] else rows[0]
