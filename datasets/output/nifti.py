"""NIfTI results."""

from importlib import import_module
from pathlib import Path
from typing import Any

from ..formats.nifti_header import write_geometry
from ..formats.stored import pack_attributes, reading
from .metadata import own_attributes
from .stacks import StackWriter


class NiftiWriter(StackWriter):
    """Writes NIfTI-1, or NIfTI-2 if a side is too long.

    Channels go along the fourth axis, as viewers expect. A time-lapse has time there, and channels along the fifth.
    """

    frame_suffix = ".h5"

    def room(self) -> int:
        with reading(f"Writing {self.target}"):
            import_module("nibabel")
        return super().room()

    def convert(self, path: Path) -> None:
        import nibabel

        layout = self.layout
        axes = "c" * (len(self.channels) > 1) + "t" * bool(layout.time) + "zyx"
        lengths = dict(zip(layout.axes, layout.stored_shape, strict=True))
        shape = [lengths[axis] for axis in axes]
        header: Any = nibabel.Nifti1Header() if max(shape) < 1 << 15 else nibabel.Nifti2Header()
        header.set_data_shape(shape[::-1])
        header.set_data_dtype(layout.dtype)
        write_geometry(header, layout.geometry)
        if layout.time and layout.time.interval:
            header["pixdim"][4] = layout.time.interval
            header.set_xyzt_units(header.get_xyzt_units()[0], "sec")
        if len(axes) == 5:
            header.set_intent("vector")
        attributes = pack_attributes({**own_attributes(layout), "axes": axes})
        header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", attributes))
        with nibabel.openers.ImageOpener(str(path), "wb") as file:
            header.write_to(file)
            for channel in self.channels:
                for plane in self.planes([channel]):
                    file.write(plane.tobytes())
