"""A volume's own spacing, in the unit of the spacing that a model resamples it to.

nnU-Net's plans have no unit: their numbers are whatever its reader of the training images returned.
"""

import json
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from ....datasets.cases import case_name
from ....datasets.geometry import MILLIMETRE, Vector, vector
from ....datasets.volume import Volume
from ...base.progress import log
from ...errors import InputError
from ...networks.formats.textfile import read_text

_SECTION = 999.0  # A 2D image counts as one section, this many times as thick as its pixels are wide.
_warn = lru_cache(1)(log.warning)  # A job asks for a volume's spacing both to plan and to run.


def own_spacing(volume: Volume, spacing_from: str, is_given: bool = False) -> Vector:
    """Return the z,y,x spacing that `Resample.spacing_from` names. `is_given` says that the user set the voxel size."""
    geometry = volume.geometry
    if spacing_from == "picture":
        return _SECTION, 1.0, 1.0
    if spacing_from == "json":
        return vector(geometry.sides) if is_given else _from_json(volume)
    is_flat = "z" not in volume.axes
    if not all(geometry.spacing[is_flat:]):
        raise InputError(
            f"{volume.name} gives no voxel size, which the model needs in order to resample it. "
            "Give it as in --voxel-size 2,0.5,0.5mm."
        )
    if geometry.nifti:
        sides = _from_nifti(volume, spacing_from == "mm")
    else:
        sides = geometry.sides / (MILLIMETRE if geometry.has_unit else 1)
    return vector((_SECTION * sides[1:].max(), *sides[1:]) if is_flat else sides)


def _from_nifti(volume: Volume, in_mm: bool) -> np.ndarray:
    """Return the spacing in mm or in the header's unit, with every digit of the header: a new size may hang on them."""
    import nibabel

    from ....datasets.formats.nifti_header import nanometres_in

    unit = nanometres_in(volume.geometry.nifti.unit if volume.geometry.nifti else "mm")
    sides = volume.geometry.sides / unit
    if isinstance(volume.path, Path) and volume.path.name.lower().endswith((".nii", ".nii.gz")):
        header: Any = nibabel.load(volume.path).header
        stored = np.abs(header["pixdim"][3:0:-1].astype(float))
        sides = np.where(np.isclose(stored, sides, rtol=1e-6, atol=0), stored, sides)
    return sides * (unit / MILLIMETRE) if in_mm else sides


def _from_json(volume: Volume) -> Vector:
    """Read `spacing` from the `CASE.json` beside `CASE_0000.tif`. Without that file it is 1, 1, 1."""
    image = volume.path
    path = image.with_name(f"{case_name(image) or image.stem}.json") if isinstance(image, Path) else None
    if not (path and path.is_file()):
        lacking = f"There is no {path}" if path else f"No JSON file lies beside {volume.name}"
        _warn(f"{lacking}, so its spacing is taken as 1,1,1, as nnU-Net does. Give another with --voxel-size.")
        return 1.0, 1.0, 1.0
    text = read_text(path)
    try:
        sides = vector(json.loads(text)["spacing"])
        if not all(0 < side < inf for side in sides):
            raise ValueError
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise InputError(f'{path} must hold three sides above 0, as in {{"spacing": [2, 0.5, 0.5]}}.') from error
    return sides
