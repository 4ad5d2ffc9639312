"""Options that say how a volume is to be read."""

from typing import Annotated, Any

from .options import numbers, option

READING = "Where a file does not say"
Axes = Annotated[str | None, option(READING, "ORDER", "Its axes in stored order, such as zyxc.")]
VoxelSize = Annotated[str | None, option(READING, "Z,Y,X", "In nm, or as in 2,0.5,0.5um. It wins over the file's own.")]
Channels = Annotated[str | None, option(READING, "C,...", "The channels to use, counted from 0.")]


def reading_options(axes: str | None, voxel_size: str | None, channels: str | None) -> dict[str, Any]:
    """The keywords for `open_volume`."""
    from ..datasets.voxel_size import in_nanometres, question_unit

    if voxel_size is not None:
        question_unit(voxel_size)
    return {
        "axes": axes,
        "voxel_size": voxel_size and in_nanometres(voxel_size),
        "channels": numbers(channels, int, "--channels"),
    }
