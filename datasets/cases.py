"""nnU-Net's names for images: the channels of a case are the files `CASE_0000.nii.gz`, `CASE_0001.nii.gz` and so on."""

import re
from collections.abc import Callable, Sequence
from os import PathLike
from os.path import expanduser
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


def cases_in(address: str, opener: Callable[[str], Volume]) -> list[str]:
    """Return the first file of each case, if the address is a folder of cases. `opener` opens a case for the model.

    A folder of numbered sections, more than the model has channels, holds no cases: it is one volume.
    """
    folder = Path(expanduser(address))
    files = sorted(each for each in folder.glob("*_*") if _CHANNEL.fullmatch(each.name) and format_by_suffix(each))
    firsts = [str(file) for file in files if case_name(file)]
    unused = [Path(each) for each in without_later_channels(list(map(str, files)), opener) if each not in firsts]
    if not firsts or (len(firsts) == 1 and unused and getattr(format_by_suffix(unused[0]), "is_section", False)):
        return []
    if extra := next((file for file in unused if _channel_file(file, 0).exists()), None):
        raise InputError(f"{extra} is one channel more than the model takes. Choose some with --channels.")
    if unused:
        log.warning(f"{len(unused)} file(s) in {folder} have no channel 0000 and are left out, as {unused[0].name}.")
    return firsts


def without_later_channels(addresses: Sequence[str], opener: Callable[[str], Volume]) -> list[str]:
    """Leave out the files that are read with the first of their case, as when a shell has expanded `images/*`."""
    firsts = {address for address in addresses if case_name(Path(address))}
    read = {file for first in sorted(firsts) for file in opener(first).files}
    return [address for address in addresses if address in firsts or Path(address).resolve() not in read]


def open_case(
    source: Source,
    axes: str | None,
    voxel_size: Any,
    channels: Any,
    expected: int | None,
    opener: Callable[..., Volume] = open_volume,
) -> Volume:
    """Open a volume as `opener` does. If it is `CASE_0000`, add the case's next files, up to `expected` channels.

    As in nnU-Net, the files are joined voxel by voxel, and the first one's geometry counts.
    """
    path, dataset = split_address(source) if isinstance(source, str | PathLike) else (None, None)
    if not (isinstance(path, Path) and case_name(path)):
        return opener(source, axes, voxel_size, channels, expected)
    volumes = [opener(source, axes, voxel_size, None, expected)]
    while expected is None or sum(volume.shape[0] for volume in volumes) < expected:
        if not (file := _channel_file(path, len(volumes))).exists():
            if expected is None:
                break
            raise InputError(f"The model takes {expected} channels, but {file} is missing.")
        volumes.append(opener(f"{file}:/{dataset}" if dataset else str(file), axes, voxel_size))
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
