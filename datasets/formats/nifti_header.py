"""A geometry in a NIfTI header, after the three methods of nifti1.h. The header is nibabel's."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..geometry import MILLIMETRE, Geometry, NiftiForms

_NANOMETRES = {"meter": 1e9, "micron": 1e3}
_ALIGNED = 2  # The code for a world that is another file's.
_REVERSED = np.ix_([2, 1, 0, 3], [2, 1, 0, 3])  # Turns an affine in x,y,z into one in z,y,x, and back.


def nanometres_in(unit: str) -> float:
    """Return the length of a header's unit in nm. An unknown unit is taken for mm."""
    return _NANOMETRES.get(unit, MILLIMETRE)


def read_geometry(header: Any) -> Geometry:
    """Return the geometry of the file's k,j,i axes. The sform goes before the qform, as in nibabel."""
    unit = header.get_xyzt_units()[0]
    factor = nanometres_in(unit)
    sizes = [abs(size) if 0 < abs(size) < np.inf else 1.0 for size in header["pixdim"][3:0:-1].tolist()]
    (sform, sform_code), (qform, qform_code) = header.get_sform(coded=True), header.get_qform(coded=True)
    if set(sizes) == {1} and _is_usable(sform) and not qform_code:  # Some programs set the sform and nothing else.
        sizes = [float(f"{side:.6g}") for side in np.linalg.norm(sform[:3, 2::-1], axis=0)]
    spacing = [float(f"{size * factor:.7g}") for size in sizes]

    def placed(affine: Any) -> Geometry | None:
        if not _is_usable(affine):
            return None
        geometry = Geometry.from_affine(affine[_REVERSED] * factor, spacing)
        return replace(geometry, has_unit=has_unit)

    has_unit = unit != "unknown" or set(sizes) != {1}
    sform, qform = placed(sform), placed(qform)
    forms = NiftiForms(int(sform_code) if sform else 0, int(qform_code) if qform else 0, sform and qform, unit)
    return replace(sform or qform or replace(Geometry.of(spacing), has_unit=has_unit), nifti=forms)


def _is_usable(affine: np.ndarray | None) -> bool:
    return affine is not None and bool(np.isfinite(affine).all() and np.linalg.det(affine))


def write_geometry(header: Any, geometry: Geometry) -> None:
    """Set the voxel size, both forms and their codes, in the unit of the NIfTI that they came from or else in mm."""
    is_measured = geometry.has_unit and any(geometry.spacing)
    forms = geometry.nifti or NiftiForms(_ALIGNED, _ALIGNED, unit="mm" if is_measured else "unknown")
    if not (forms.sform_code or forms.qform_code) and any(geometry.origin or ()):
        forms = replace(forms, sform_code=_ALIGNED, qform_code=_ALIGNED)  # Without a form, there is no origin.
    factor = nanometres_in(forms.unit) if geometry.nifti or is_measured else 1

    def affine(of: Geometry) -> np.ndarray:
        z, y, x = (side or factor for side in of.spacing)
        return replace(of, spacing=(z, y, x)).affine[_REVERSED] / [[factor], [factor], [factor], [1]]

    header.set_qform(affine(forms.qform or geometry), forms.qform_code)
    header.set_sform(affine(geometry), forms.sform_code)
    header["pixdim"][1:4] = [(side or factor) / factor for side in geometry.spacing[::-1]]
    header.set_xyzt_units("mm" if geometry.stated and forms.unit == "unknown" else forms.unit)
