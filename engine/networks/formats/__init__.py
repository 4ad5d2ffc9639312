"""The registry of all that can stand for a network or a model. To add a source, write a reader and list it here."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import h5py

from ...errors import InputError
from ..checked_hdf5 import read_hdf5
from .bioimageio.files import is_package
from .nnunet.layout import is_results
from .original.layout import is_checkpoint


@dataclass(frozen=True)
class NetworkRequest:
    """What is asked of an untrained network. The fields are the arguments of `load_network`."""

    channels: int | None = None
    outputs: int | None = None
    voxel_size: Sequence[float] | None = None
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class NetworkFormat:
    """One source of networks. Its reader is imported only when it is used.

    The reader of a trained source is `read(path) -> Model`, and some also take the folds or the outputs to use. That of
    an untrained one is `read(path, request) -> Network`, where the request is a `NetworkRequest`.
    """

    reader: str  # `module:function` in this package.
    claims: Callable[[Path], bool]  # Whether a path is of this kind. It must be quick, and import no layers.
    is_trained: bool = True

    def read(self, path: Path, *request: NetworkRequest | Sequence[str] | Sequence[int]) -> Any:
        """Import the reader and call it."""
        module, _, function = self.reader.partition(":")
        return getattr(import_module(f".{module}", __name__), function)(path, *request)


def _ends_in(suffix: str) -> Callable[[Path], bool]:
    return lambda path: path.suffix.lower() == suffix


def _is_preset(path: Path) -> bool:
    return path.name.lower().startswith("preset:") and not path.exists()


def _is_model_file(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with read_hdf5(path) as file:
        return "format" in file.attrs and "version" in file.attrs and "header" in file


PRESET = NetworkFormat("native:read_preset", _is_preset, is_trained=False)
MODEL_FILE = NetworkFormat("native:read_file", _is_model_file)
NNUNET = NetworkFormat("nnunet.reader:read_results", is_results)
ONNX = NetworkFormat("onnx.importer:read_model", _ends_in(".onnx"))
PACKAGE = NetworkFormat("bioimageio.reader:read_package", is_package)
FORMATS = [  # The first that claims a path reads it.
    NetworkFormat("native:read_run", lambda path: (path / "model.h5").is_file()),
    ONNX,
    NetworkFormat("toml:read", _ends_in(".toml"), is_trained=False),
    NetworkFormat("original.text:read", _ends_in(".znn"), is_trained=False),
    PACKAGE,
    NNUNET,
    MODEL_FILE,
    NetworkFormat("original.checkpoint:read_checkpoint", is_checkpoint),
    PRESET,
]


def network_format(path: Path) -> NetworkFormat | None:
    """Return the first format that claims a path, if any does."""
    return next((kind for kind in FORMATS if kind.claims(path)), None)


def names_network(subject: object) -> bool:
    """Tell whether a user's argument means a network or a model, and not a volume. A bare word means a preset."""
    if isinstance(subject, str | PathLike):
        path = Path(subject).expanduser()
        with suppress(InputError, OSError):  # The readers of volumes will say what is wrong with the file.
            return bool(network_format(path)) or (str(subject).isidentifier() and not path.is_dir())
    return False
