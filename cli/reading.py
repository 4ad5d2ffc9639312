"""Options that say how a volume is to be read."""

from typing import Annotated, Any

import typer

Axes = Annotated[str | None, typer.Option(help="The file's axes in stored order, such as zyxc. Default: its own.")]
VoxelSize = Annotated[str | None, typer.Option(metavar="Z,Y,X", help="In nm. Default: the file's own.")]
Channels = Annotated[str | None, typer.Option(metavar="C,...", help="The channels to use, counted from 0.")]


def reading_options(axes: str | None, voxel_size: str | None, channels: str | None) -> dict[str, Any]:
    """The keywords for `open_volume`."""
    return {
        "axes": axes,
        "voxel_size": numbers(voxel_size, float, "--voxel-size"),
        "channels": numbers(channels, int, "--channels"),
    }


def numbers(text: str | None, kind: type, option: str) -> list | None:
    try:
        return None if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        raise typer.BadParameter(f"give numbers with commas between them, not '{text}'.", param_hint=option) from None
