"""nnU-Net's names for images: the channels of a case are the files `CASE_0000.nii.gz`, `CASE_0001.nii.gz` and so on."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.base.progress import log
from ..engine.errors import InputError
from .channels import joined
from .formats import format_by_suffix, split_address
from .geometry import ROUNDING
from .volume import Source, Volume, open_volume

_CHANNEL = re.compile(r"(?P<case>[^.].*)_(?P<number>\d{4})(?P<ending>(\.[A-Za-z]\w*)+)")


def case_name(path: Path) -> str | None:
    """Return CASE if a file is named as the first channel of one."""
    match = _CHANNEL.fullmatch(path.name)
    return match["case"] if match and match["number"] == "0000" else None


def cases_in(folder: Path, channels: int) -> list[Path]:
    """Return the first file of each case in a folder, for a model of so many channels.

    There are none if the folder is one volume, as a stack of more sections than there are channels is.
    """
    files = sorted(each for each in folder.glob("*_*") if _CHANNEL.fullmatch(each.name) and format_by_suffix(each))
    firsts = [file for file in files if case_name(file)]
    if len(firsts) == 1 and len(files) > channels and getattr(format_by_suffix(firsts[0]), "is_section", False):
        return []
    for first in firsts:
        if (extra := _channel_file(first, channels)).exists():
            raise InputError(f"The model takes {channels} channel(s), but there is also {extra}. Check the folder.")
    if firsts and (strays := [file for file in files if not _channel_file(file, 0).exists()]):
        log.warning(f"{len(strays)} file(s) in {folder} have no channel 0000 and are left out, as {strays[0].name}.")
    return firsts


def without_later_channels(addresses: Sequence[str]) -> list[str]:
    """Leave out each file whose case is there by its first channel too, as when a shell expands `images/*`."""
    paths = {address: Path(address) for address in addresses}
    given = set(paths.values())
    later = {path for path in given if _CHANNEL.fullmatch(path.name) and not case_name(path)}
    return [address for address, path in paths.items() if not (path in later and _channel_file(path, 0) in given)]


def open_case(source: Source, expected: int | None, axes: str | None, voxel_size: Any, channels: Any) -> Volume:
    """Open a volume as `open_volume` does. If it is `CASE_0000`, add the case's next files, up to `expected` channels.

    As in nnU-Net, the files are joined voxel by voxel, and the first one's geometry counts.
    """
    path, dataset = split_address(source) if isinstance(source, str | PathLike) else (None, None)
    if not (path and case_name(path)):
        return open_volume(source, axes, voxel_size, channels, expected)
    volumes = [open_volume(source, axes, voxel_size, expected_channels=expected)]
    while expected is None or sum(volume.shape[0] for volume in volumes) < expected:
        if not (file := _channel_file(path, len(volumes))).exists():
            if expected is None:
                break
            raise InputError(f"The model takes {expected} channels, but {file} is missing.")
        volumes.append(open_volume(f"{file}:/{dataset}" if dataset else file, axes, voxel_size))
        _check_alike(volumes[0], volumes[-1])
    return open_volume(joined(volumes, f"{len(volumes)} files") if volumes[1:] else volumes[0], channels=channels)


def _channel_file(path: Path, number: int) -> Path:
    return path.with_name(_CHANNEL.sub(rf"\g<case>_{number:04}\g<ending>", path.name))


def _check_alike(first: Volume, other: Volume) -> None:
    if first.box != other.box or not np.allclose(first.geometry.sides, other.geometry.sides, ROUNDING, 0):
        raise InputError(
            f"The channels of a case must have one shape and one voxel size, but {other.name} differs from "
            f"{first.name}. Resample it to the first."
        )
    if not np.allclose(first.geometry.affine, other.geometry.affine, ROUNDING, first.geometry.sides.min() / 10):
        log.warning(f"{other.name} has another origin or direction than {first.name}. Check that they are aligned.")
