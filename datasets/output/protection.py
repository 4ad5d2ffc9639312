"""Keeping results away from the inputs, by whatever links those are reached."""

from collections import defaultdict
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from ...engine.errors import InputError
from ..formats import format_by_suffix, split_address
from ..formats.handles import open_hdf5
from ..formats.stored import reading
from ..stores.url import Url, on_disk
from ..volume import Volume

Inode = tuple[int, int | Path]  # A device and a file's number on it, which all names of the file share.


class Inputs:
    """The files and HDF5 datasets that a command reads."""

    def __init__(self, inputs: Iterable[Volume | Path | str] = ()):
        """An input is a volume, or a file of which every byte counts, such as a model."""
        self._whole: dict[Inode, str] = {}  # Files that are read and folders that hold one, with the input's name.
        self._datasets: dict[Inode, dict[str, str]] = defaultdict(dict)  # The names read in each HDF5 file.
        self._arrays: dict[Path, str] = {}  # The folders of Zarr arrays.
        self._sections: dict[Path, str] = {}  # Folders of sections.
        self._remote: dict[Url, str] = {}  # Remote arrays, and the folders that hold one.
        self._remote_arrays: dict[Url, str] = {}
        for each in inputs:
            self.add(each)

    def add(self, source: Volume | Path | str) -> None:
        """Count one more volume or file among the inputs."""
        if not isinstance(source, Volume):
            if Path(source).exists():
                self._whole[_inode(Path(source))] = str(source)
            return
        for file, dataset in source.datasets:
            self._datasets[_inode(file)][dataset] = source.name
        if source.files and isinstance(header := source.files[0], Url):
            self._remote |= dict.fromkeys(header.parents, source.name)
            self._remote_arrays[header.parent] = source.name
        files = on_disk(source.files)
        containers = {file for file, _ in source.datasets}
        for path in {*files, *(folder for file in files for folder in file.parents)} - containers:
            self._whole[_inode(path)] = source.name
        arrays = [path for path in files if path.is_dir()]
        self._arrays |= dict.fromkeys(arrays, source.name)
        if isinstance(source.path, Path) and source.path.is_dir() and not arrays:
            self._sections[source.path.resolve()] = source.name

    def protect_from(self, address: str | PathLike) -> None:
        """Refuse an output that is an input, holds one, or lies inside one."""
        path, dataset = split_address(address)
        if name := self._harmed_remotely(path) if isinstance(path, Url) else self._harmed(path, dataset or "main"):
            raise InputError(f"Writing {address} would change {name}, which is an input. Choose another output.")

    def _harmed_remotely(self, url: Url) -> str | None:
        return next(filter(None, [self._remote.get(url), *map(self._remote_arrays.get, url.parents)]), None)

    def _harmed(self, path: Path, dataset: str) -> str | None:
        """Return the name of an input that writing this file or dataset would change, if there is one."""
        target, kind = path.resolve(), format_by_suffix(path)
        names = [self._arrays.get(folder) for folder in target.parents]
        if kind and kind.is_section:  # It would be taken for one more section.
            names += [self._sections.get(target.parent), self._sections.get(path.parent.resolve())]
        if target.exists():
            names.append(self._whole.get(_inode(target)))
            if read := self._datasets.get(_inode(target)):
                names += [_harmed_dataset(target, dataset, read)] if kind and kind.default_dataset else read.values()
        return next(filter(None, names), None)


def _harmed_dataset(path: Path, dataset: str, read: dict[str, str]) -> str | None:
    """Find the input that is this dataset of an HDF5 file, under whatever name."""
    if dataset in read:
        return read[dataset]
    with reading(str(path)), open_hdf5(path) as file:
        replaced = file.get(dataset)
        if replaced is None:
            return None
        return next((source for name, source in read.items() if file.get(name) == replaced), None)


def _inode(path: Path) -> Inode:
    status = path.stat()
    return status.st_dev, status.st_ino or path.resolve()  # Some network and cloud drives on Windows give every file 0.
