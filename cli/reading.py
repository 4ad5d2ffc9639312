"""Options that say how a volume is to be read."""

from typing import Annotated, Any

from .options import numbers, option

READING = "Where a file does not say"
Axes = Annotated[str | None, option(READING, "ORDER", "Its axes in stored order, such as zyxc.")]
VoxelSize = Annotated[str | None, option(READING, "Z,Y,X", "In nm: 0.5 µm is 500. It wins over the file's own.")]
Channels = Annotated[str | None, option(READING, "C,...", "The channels to use, counted from 0.")]


def reading_options(axes: str | None, voxel_size: str | None, channels: str | None) -> dict[str, Any]:
    """The keywords for `open_volume`."""
    return {
        "axes": axes,
        "voxel_size": numbers(voxel_size, float, "--voxel-size"),
        "channels": numbers(channels, int, "--channels"),
    }
