"""The registry of volume formats. docs/new-format.md shows how to add one."""

import re
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import product
from os import PathLike, fspath, sep
from os.path import exists, expanduser, isdir, splitdrive
from pathlib import Path
from typing import Any

from ...engine.errors import InputError
from ..stores.headers import HEADERS, ask, check_access, has_header
from ..stores.url import Location, Url, is_url, split_url
from .dicom_files import is_dicom
from .stored import Stored, reading


@dataclass(frozen=True)
class VolumeFormat:
    """All that the rest of znn knows about a file format. Its module is imported only when such a file is used."""

    module: str  # In this package. Its `read(path, dataset)` returns a `Stored`.
    suffixes: tuple[str, ...] = ()  # In lower case, the usual one first.
    writer: str | None = None  # `package.module:Class` below `znn.datasets`: the `Writer` of results, if there is one.
    markers: tuple[str, ...] = ()  # For a format that is a folder, the files of which any one marks it as such.
    is_container: bool = False  # It holds named arrays, whose shapes the module's `volumes(path)` returns by name.
    has_series: bool = False  # It is no container, but `volumes` lists images in it, which `read` takes as `dataset`.
    default_dataset: str | None = None  # If results share a file, the name of one that is given none.
    is_section: bool = False  # A folder of such files is a stack of sections.
    marker_keys: tuple[str, ...] = ()  # If the markers have common names, the JSON keys of which they hold one.
    bucket_writer: str | None = None  # As `writer`, for a result at s3:// or gs://.

    def writer_class(self, in_bucket: bool = False) -> Any:
        """Import and return the format's `Writer`."""
        module, _, name = str(self.bucket_writer if in_bucket else self.writer).partition(":")
        return getattr(import_module(f"..{module}", __name__), name)


FORMATS = [
    VolumeFormat(
        "hdf5", (".h5", ".hdf5", ".hdf", ".he5"), "output.hdf5:Hdf5Writer", is_container=True, default_dataset="main"
    ),
    VolumeFormat("hdf5", (".mat",), is_container=True),
    VolumeFormat("tiff", (".tif", ".tiff", ".btf"), "output.tiff:TiffWriter", has_series=True, is_section=True),
    VolumeFormat(
        "omezarr",
        (".zarr",),
        "output.omezarr:ZarrWriter",
        ("zarr.json", ".zarray", ".zgroup"),
        is_container=True,
        bucket_writer="output.bucket:BucketZarrWriter",
    ),
    VolumeFormat("n5", (".n5",), markers=("attributes.json",), is_container=True, marker_keys=("n5", "blockSize")),
    VolumeFormat(
        "precomputed",
        (".precomputed",),
        "output.precomputed:PrecomputedWriter",
        markers=("info",),
        is_container=True,
        marker_keys=("scales",),
        bucket_writer="output.precomputed:BucketPrecomputedWriter",
    ),
    VolumeFormat("mrc", (".mrc", ".map", ".rec", ".st", ".mrcs", ".mrc.gz", ".map.gz"), "output.mrc:MrcWriter"),
    VolumeFormat("nifti", (".nii", ".nii.gz"), "output.nifti:NiftiWriter"),
    VolumeFormat("npy", (".npy",)),
    VolumeFormat("nrrd", (".nrrd",), "output.nrrd:NrrdWriter", has_series=True),
    VolumeFormat("nrrd", (".nhdr",), has_series=True),
    VolumeFormat("picture", (".png",), "output.png:PngWriter", ("sections.json",), is_section=True),
    VolumeFormat("picture", (".jpg", ".jpeg", ".bmp"), is_section=True),
    VolumeFormat("czi", (".czi",), is_container=True),
    VolumeFormat("nd2", (".nd2",), is_container=True),
    VolumeFormat("lif", (".lif",), is_container=True),
    VolumeFormat("imaris", (".ims",), has_series=True),
    _DICOM := VolumeFormat("dicom", (".dcm",), is_container=True),
]
_SECTIONS = VolumeFormat("sections")  # Any folder that no format claims.


def format_by_suffix(path: Location) -> VolumeFormat | None:
    """Return the format that a file's name stands for, if any. The file need not exist."""
    return next((kind for kind in FORMATS if path.name.lower().endswith(kind.suffixes)), None)


def split_suffix(path: Location) -> tuple[str, str]:
    """Split a file's name into its stem and, in lower case, the suffix of its format, which may be empty."""
    name, kind = path.absolute().name, format_by_suffix(path)
    suffix = next((each for each in (".ome.tif", *(kind.suffixes if kind else ())) if name.lower().endswith(each)), "")
    return name[: len(name) - len(suffix)], suffix


def is_plain_folder(folder: Path) -> bool:
    """Tell whether a folder is neither a store, such as Zarr, nor DICOM."""
    with reading(str(folder)):
        return _format_of(folder) is _SECTIONS


def output_format(path: Location) -> VolumeFormat:
    """Return the format in which a result of this name is written."""
    if isinstance(path, Url) and not (path.is_bucket and path.parts):
        raise InputError(f"Cannot write to {path}. Give a path, or a name in a bucket, as in s3://BUCKET/NAME.zarr.")
    written = [kind for kind in FORMATS if (kind.bucket_writer if isinstance(path, Url) else kind.writer)]
    if (kind := format_by_suffix(path)) and kind in written:
        return kind
    *others, last = (kind.suffixes[0] for kind in written)
    raise InputError(f"Cannot tell how to write {path}. End its name in {', '.join(others)} or {last}.")


def split_address(address: str | PathLike) -> tuple[Location, str | None]:
    """Split `FILE` or `FILE:/DATASET` into a path and a dataset. After a container's suffix, the slash may be left out.

    A colon may also be part of a name, as in the folder `run 1:/`, or of a drive on Windows.
    """
    text = fspath(address)
    if is_url(text):
        return split_url(text)
    for colon in re.compile(":").finditer(text, len(splitdrive(text)[0])):
        file, rest = text[: colon.start()], text[colon.end() :].replace(sep, "/")  # A Windows `Path` turns slashes.
        kind = format_by_suffix(Path(file))
        ends_folder = isdir(expanduser(f"{file}:")) or (not kind and format_by_suffix(Path(rest.partition(":")[0])))
        if (rest.startswith("/") and not ends_folder) or (kind and kind.is_container and not exists(text)):
            return Path(expanduser(file)), rest.strip("/") or None
    return Path(expanduser(text)), None


def dataset_names(path: Location) -> list[str]:
    """Return the names of the volumes inside a container, such as an HDF5 file or a Zarr store."""
    with reading(str(path)):
        kind = _format_of(path)
        has_names = kind.is_container or kind.has_series
        return list(import_module(f".{kind.module}", __name__).volumes(path)) if has_names else []


def read_stored(path: Location, dataset: str | None = None) -> Stored:
    """Open a file or folder of any known format, without reading its voxels."""
    with reading(str(path)):
        kind = _format_of(path, dataset)
        if dataset and not (kind.is_container or kind.has_series):
            raise InputError(f"{path} holds no named datasets. Leave out ':/{dataset}'.")
        stored: Stored = import_module(f".{kind.module}", __name__).read(path, dataset)
    return replace(stored, files=[file.resolve() for file in stored.files or [path]])


def _format_of(path: Location, dataset: str | None = None) -> VolumeFormat:
    if isinstance(path, Url):
        return _remote_format(path, path / (dataset or ""))
    if not path.exists():
        remedy = "For a stack of sections, give their folder." if "*" in path.name else "Check the path."
        raise InputError(f"{path} does not exist. {remedy}")
    named = format_by_suffix(path)
    if path.is_dir():
        marked = named if named and named.markers else _marked(FORMATS, path, path / "s0")
        return marked or (_DICOM if is_dicom(path, _is_section) else _SECTIONS)
    if named is None and is_dicom(path, _is_section):
        return _DICOM
    if named is None:
        known = ", ".join(suffix for kind in FORMATS for suffix in kind.suffixes)
        raise InputError(f"{path} is not named like a volume. Give a folder of sections, or one of: {known}.")
    return named


def _is_section(path: Path) -> bool:
    return bool((kind := format_by_suffix(path)) and kind.is_section)


def _marked(kinds: list[VolumeFormat], *folders: Location) -> VolumeFormat | None:
    """Return the format of the first folder that has a format's marker. A stack may have notes under such a name."""
    for folder, kind in product(folders, kinds):
        if any(has_header(folder / name, kind.marker_keys) for name in kind.markers):
            return kind
    return None


def _remote_format(url: Url, array: Url) -> VolumeFormat:
    """Return the format at a URL: by its headers, or else by the name of a folder on the way to it."""
    kinds = [kind for kind in FORMATS if kind.markers and {*kind.markers} <= {*HEADERS}]
    if format_by_suffix(url) not in (None, *kinds):
        raise InputError(f"Only Zarr, N5 and precomputed are read from a URL. Download {url} first.")
    ask([url, array, array / "0", array / "s0", *array.parents[:2]])  # All that a reader is likely to look at.
    if kind := _marked(kinds, array, url, array / "s0"):
        return kind
    check_access(array)
    if kind := next((kind for kind in map(format_by_suffix, (url, *url.parents)) if kind in kinds), None):
        return kind
    raise InputError(f"There is no Zarr, N5 or precomputed volume at {url}. Check the address.")
