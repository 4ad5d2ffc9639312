"""What a format's reader returns, and how it reports a file that it cannot read."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ...engine.errors import InputError, suggest
from ..box import sizes_text
from ..geometry import Geometry
from ..stores.url import Location
from .values import is_opaque

_MARK = b"znn:"
_EXTRAS = {  # For each optional module, its package and the extra of znn that has it.
    **{name: (name, "formats") for name in ("hdf5plugin", "imagecodecs", "mrcfile", "nibabel")},
    **{name: (name, "microscopes") for name in ("czifile", "liffile", "nd2")},
    "gdcm": ("python-gdcm", "clinical"),
    "nrrd": ("pynrrd", "clinical"),
    "pydicom": ("pydicom", "clinical"),
}


@dataclass(frozen=True)
class Stored:
    """An array as its file has it."""

    array: Any  # Has `shape` and `dtype`, and gives any thread an ndarray for slices. `chunks` are decoded whole.
    axes: str | None = None  # A letter of "tczyx" for each axis, "?" for one in doubt; None if the file names none.
    geometry: Geometry = field(default_factory=Geometry)  # Along the axes that the file calls z, y and x.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dataset: str | None = None
    # Every file that holds voxels or header. A folder stands for all that is in it. At a URL, only the headers.
    files: Sequence[Location] = ()
    datasets: Sequence[tuple[Path, str]] = ()  # Every HDF5 file and name on the way to the voxels, links included.
    geometry_is_by_name: bool = False  # With no `axes`, it is for whichever prove to be z,y,x, not for stored order.
    has_alpha: bool = False  # The last channel is opacity.
    interval: float | None = None  # The seconds from one frame of a time-lapse to the next.

    def geometry_along(self, axes: str) -> Geometry:
        """Return the geometry once the stored axes are known to be `axes`, which the user may have renamed."""
        before, after = spatial_axes(self.axes), spatial_axes(axes)
        if self.axes is None:
            before = after if self.geometry_is_by_name else before[-len(after) :]
        if sorted(before) != sorted(after):
            return self.geometry
        renamed = dict(zip(after, before, strict=True))
        return self.geometry.transposed(["zyx".index(renamed.get(axis, axis)) for axis in "zyx"])

    def has_opaque_alpha(self, axes: str) -> bool:
        """Tell whether the last channel is an opacity that hides nothing. To be sure of that, it reads the file."""
        return self.has_alpha and "c" in axes and axes.index("c") == (self.axes or "").rfind("c") and self._is_opaque

    @cached_property
    def _is_opaque(self) -> bool:
        """Whether the last channel hides nothing. It is read once for all frames of a time-lapse."""
        with reading(str(self.files[0])):
            return is_opaque(self.array, (self.axes or "").rfind("c"))


def spatial_axes(axes: str | None) -> str:
    """Return the letters z, y and x in the order in which `axes` has them. Unnamed axes are taken for z,y,x."""
    return "".join(axis for axis in axes or "zyx" if axis in "zyx")


def pack_attributes(attributes: Mapping[str, Any]) -> bytes:
    """Encode attributes for a format that has room only for comments."""
    return _MARK + json.dumps(attributes).encode()


def unpack_attributes(comments: Iterable[bytes]) -> dict[str, Any]:
    """Return the attributes that `pack_attributes` put in one of the comments, if any."""
    return next((json.loads(text.removeprefix(_MARK)) for text in comments if text.startswith(_MARK)), {})


def choose_dataset(path: Location, wanted: str | None, shapes: Mapping[str, Sequence[int]]) -> str:
    """Return the only volume in a file if none is asked for. Otherwise raise an error that lists what there is."""
    if wanted is None and len(shapes) == 1:
        return next(iter(shapes))
    if not shapes:
        raise InputError(f"{path} holds no array of numbers with two or more axes. Is it the right file?")
    listed = ", ".join(f"/{name} ({sizes_text(shape)})" for name, shape in list(shapes.items())[:40])
    if wanted is None:
        raise InputError(f"{path} holds {len(shapes)} volumes: {listed}. Name one, as in {path}:/{next(iter(shapes))}")
    raise InputError(f"{path} has no volume /{wanted}. It holds {listed}. {suggest(wanted, list(shapes)[:40])}")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn whatever a library raises over a bad file into a message that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except BlockingIOError as error:
        raise InputError(f"{what} is locked: another program has it open for writing. Close it there.") from error
    except PermissionError as error:
        raise InputError(f"You have no permission to read {what}.") from error
    except Exception as error:
        for module, (package, extra) in _EXTRAS.items():
            if f"'{module}'" in str(error):
                raise InputError(
                    f"{what} needs the package {package}, from znn's extra [{extra}]. Run: pip install {package}"
                ) from error
        raise InputError(f"Cannot read {what}: {error}. If it is truncated or damaged, copy it again.") from error
