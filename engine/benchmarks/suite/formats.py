"""Reading and writing each format block by block, as `infer` does, beside its library doing the whole at once."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import h5py
import numpy as np
import tifffile
import zarr
from PIL import Image

from ....datasets.box import Triple
from ....datasets.formats.precomputed import DRIVER
from ....datasets.intensity import measure, normalized
from ....datasets.output import Layout, open_output
from ....datasets.output.omezarr import CHUNK, COMPRESSOR
from ....datasets.spool import spooled
from ....datasets.stores.access import library, open_tensor
from ....datasets.volume import Volume, open_volume
from ...base.files import sync
from .rows import Figures, Order, Timing
from .samples import affinities, image_and_ids
from .vendor_files import CziTile, save_czi, save_dicom, save_imaris, save_lif, save_nd2

SIZES = {"tiny": (11, 37, 41), "large": (101, 431, 449)}
BLOCK = (64, 224, 256)


class FormatCase(NamedTuple):
    """A file's name, and the functions with which a library writes and reads it whole."""

    file: str
    library: str
    save: Callable[[Path, np.ndarray], object]
    load: Callable[[Path], np.ndarray]


def _save_hdf5(path: Path, array: np.ndarray, **options: Any) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("main", data=array, **options)


def _load_hdf5(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["main"][()]


def _save_zarr(path: Path, array: np.ndarray) -> None:
    zarr.create_array(path, data=array, chunks=(1, *CHUNK)[-array.ndim :], compressors=COMPRESSOR, zarr_format=2)


def _save_nifti(path: Path, array: np.ndarray) -> None:
    import_module("nibabel").Nifti1Image(array.T, np.eye(4)).to_filename(path)


def _load_nifti(path: Path) -> np.ndarray:
    return np.asarray(import_module("nibabel").load(path, mmap=False).dataobj)


def _save_czi(path: Path, array: np.ndarray) -> None:
    save_czi(path, (CziTile({"Z": z}, section) for z, section in enumerate(array)))


def _load_imaris(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data"][()]


def _save_nrrd(path: Path, array: np.ndarray, encoding: str = "raw") -> None:
    import_module("nrrd").write(str(path), array, {"encoding": encoding}, compression_level=1, index_order="C")


def _load_nrrd(path: Path) -> np.ndarray:
    return import_module("nrrd").read(str(path), index_order="C")[0]


def _save_n5(path: Path, array: np.ndarray) -> None:
    _save_tensor(path, {"driver": "n5", "metadata": {"compression": {"type": "gzip", "level": 1}}}, array.T)


def _save_precomputed(path: Path, array: np.ndarray) -> None:
    _save_tensor(path, {"driver": DRIVER}, array.reshape(-1, *array.shape[-3:]).T)


def _save_tensor(path: Path, spec: dict[str, Any], array: np.ndarray) -> None:
    chunks = library().ChunkLayout(read_chunk_shape=(64, 64, 64, *array.shape[3:]))
    tensor = open_tensor(path, spec, create=True, shape=array.shape, dtype=array.dtype, chunk_layout=chunks)
    tensor.write(array).result()


def _load_tensor(driver: str, path: Path) -> np.ndarray:
    return open_tensor(path, {"driver": driver}).T.read().result()


def _sections(suffix: str, library: str, save: Callable[..., object], load: Callable[..., np.ndarray]) -> FormatCase:
    def save_all(path: Path, array: np.ndarray) -> None:
        path.mkdir()
        for z, section in enumerate(array):
            save(path / f"{z:04}{suffix}", section)

    return FormatCase(
        f"sections{suffix}", library, save_all, lambda path: np.stack(list(map(load, sorted(path.iterdir()))))
    )


_save_tiff = partial(tifffile.imwrite, photometric="minisblack")
FORMATS = {
    "hdf5": FormatCase("a.h5", "h5py", _save_hdf5, _load_hdf5),
    "hdf5-gzip": FormatCase("a.h5", "h5py", partial(_save_hdf5, compression=1), _load_hdf5),
    "zarr": FormatCase("a.zarr", "zarr", _save_zarr, lambda path: np.asarray(zarr.open_array(path))),
    "tiff": FormatCase("a.tif", "tifffile", _save_tiff, tifffile.imread),
    "tiff-deflate": FormatCase("a.tif", "tifffile", partial(_save_tiff, compression="zlib"), tifffile.imread),
    "tiff-sections": _sections(".tif", "tifffile", _save_tiff, tifffile.imread),
    "png-sections": _sections(
        ".png",
        "PIL",
        lambda path, section: Image.fromarray(section).save(path, compress_level=1),
        lambda path: np.asarray(Image.open(path)),
    ),
    "nifti": FormatCase("a.nii", "nibabel", _save_nifti, _load_nifti),
    "nifti-gzip": FormatCase("a.nii.gz", "nibabel", _save_nifti, _load_nifti),
    "mrc": FormatCase(
        "a.mrc",
        "mrcfile",
        lambda path, array: import_module("mrcfile").write(path, array),
        lambda path: import_module("mrcfile").read(path),
    ),
    "npy": FormatCase("a.npy", "numpy", np.save, np.load),
    "nrrd": FormatCase("a.nrrd", "nrrd", _save_nrrd, _load_nrrd),
    "nrrd-gzip": FormatCase("a.nrrd", "nrrd", partial(_save_nrrd, encoding="gzip"), _load_nrrd),
    "dicom": _sections(
        ".dcm",
        "pydicom",
        lambda path, section: save_dicom(path, section, int(path.stem)),
        lambda path: import_module("pydicom").dcmread(path).pixel_array,
    ),
    "czi": FormatCase("a.czi", "czifile", _save_czi, lambda path: import_module("czifile").imread(path)),
    "nd2": FormatCase(
        "a.nd2",
        "nd2",
        lambda path, array: save_nd2(path, array[None, None, ..., None, None]),
        lambda path: import_module("nd2").imread(path),
    ),
    "lif": FormatCase(
        "a.lif",
        "liffile",
        lambda path, array: save_lif(path, {"Series001": ("zyx", array)}),
        lambda path: import_module("liffile").imread(path),
    ),
    "imaris": FormatCase("a.ims", "h5py", lambda path, array: save_imaris(path, [array[None, None]]), _load_imaris),
    "n5": FormatCase("a.n5", "tensorstore", _save_n5, partial(_load_tensor, "n5")),
    "precomputed": FormatCase("a.precomputed", "tensorstore", _save_precomputed, partial(_load_tensor, DRIVER)),
}
WRITTEN = ("hdf5", "zarr", "tiff", "nifti", "mrc", "nrrd", "png-sections", "precomputed")


def time_formats(order: Order) -> list[Timing]:
    """Time reading and writing each format whose library is installed, and normalising an image."""
    able = {name: each for name, each in FORMATS.items() if find_spec(each.library)}
    rows: dict[str, Callable[..., Figures]] = {f"read/{name}": partial(_read, each) for name, each in able.items()}
    rows |= {f"write/{name}": partial(_write, each) for name, each in able.items() if name in WRITTEN}
    rows["normalize"] = _normalize
    sized = {f"{name}/{size}": partial(row, order, SIZES[size]) for name, row in rows.items() for size in SIZES}
    return order.time("formats", sized)


def _sweep(volume: Volume) -> None:
    for box in volume.box.blocks(BLOCK):
        volume.read(box)


def _read(kind: FormatCase, order: Order, shape: Triple) -> Figures:
    """Time reading an 8-bit volume from the system's file cache."""
    path = Path(mkdtemp(dir=order.folder)) / kind.file
    kind.save(path, image_and_ids(shape)[0])
    return order.best(lambda: _sweep(spooled(open_volume(path)))), kind.library, order.best(partial(kind.load, path))


def _write(kind: FormatCase, order: Order, shape: Triple) -> Figures:
    """Time writing three channels of float32, or bytes as PNG. The library writes no pyramid, and cannot resume."""
    voxels = image_and_ids(shape)[0] if kind.file.endswith(".png") else affinities(shape)

    def in_blocks() -> None:
        with open_output(order.fresh(kind.file), Layout(voxels.shape, voxels.dtype, BLOCK), {}) as output:
            for box in output.pending:
                output.write(box, voxels[..., *box.slices])

    def at_once() -> None:
        kind.save(path := order.fresh(kind.file), voxels)
        for each in path.parent.rglob("*"):
            sync(each)

    return order.best(in_blocks), kind.library, order.best(at_once)


def _normalize(order: Order, shape: Triple) -> Figures:
    image = image_and_ids(shape)[0]
    volume = open_volume(image)

    def at_once() -> np.ndarray:
        floats = image.astype(np.float32)
        return (floats - floats.mean()) / floats.std()

    return order.best(lambda: _sweep(normalized(volume, measure(volume)))), "numpy", order.best(at_once)
