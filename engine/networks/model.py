"""A network with all that is needed to use it, and the HDF5 file that holds both."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, unquote

import h5py
import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from ..errors import InputError
from .atomic import write_atomically
from .network import Network

FORMAT = "znn-model"
VERSION = 1
MAX_HEADER_BYTES = 8_000_000
WANTED = "Give a run folder, its model.h5, an .onnx file or a ZNN checkpoint."
_ZYX = Field(min_length=3, max_length=3)


@dataclass(frozen=True)
class Model:
    """Change one with `dataclasses.replace`. None means unknown, as most things are for an imported network."""

    network: Network
    task: Annotated[str, Field(pattern="^(classes|affinities|values)$")] | None = None
    classes: tuple[int, ...] | None = None  # The label values, rising. Two values and one channel: it is the higher's.
    offsets: tuple[Annotated[tuple[int, ...], _ZYX], ...] | None = None  # Voxel v holds its edge to v + offset.
    normalize: str | None = None  # The rule for intensities, as `--normalize` takes it.
    intensities: dict[str, list[float]] | None = None  # Statistics of each channel of the training images.
    voxel_size: Annotated[tuple[PositiveFloat, ...], _ZYX] | None = None  # In nm.
    segmentation: dict[str, Any] = field(default_factory=dict)  # The threshold and such that did best in validation.
    patch: Annotated[tuple[PositiveInt, ...], _ZYX] | None = None  # The input size in training, or at export.
    fixed_size: bool = False  # The network is right only for inputs of size `patch`.
    details: dict[str, Any] = field(default_factory=dict)  # Any other plain data, such as scores.

    def describe(self) -> dict[str, Any]:
        """All but the network, as plain data for `restore`."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "network"}

    @staticmethod
    def restore(network: Network, description: Mapping[str, Any]) -> "Model":
        """Each setting is checked against its field's type. Other keys are left alone."""
        kinds: dict[str, Any] = {f.name: f.type for f in fields(Model) if f.name != "network"}
        settings = {}
        for key in kinds.keys() & description.keys():
            try:
                settings[key] = TypeAdapter(kinds[key]).validate_python(description[key])
            except ValidationError as error:
                raise InputError(f"Its '{key}' is damaged: {error.errors()[0]['msg']}. Give another model.") from error
        return Model(network, **settings)

    def fingerprint(self) -> str:
        """A digest that changes with the layers, arrays or settings."""
        digest = sha256(self._header())
        for array in self.network.arrays.values():
            digest.update(array.data)
        return digest.hexdigest()

    def save(self, path: str | Path, state: Mapping[str, Any] | None = None) -> None:
        """Replace `path` atomically. A checkpoint's `state` holds arrays and plain data, for `load_state`."""
        state = state or {}
        arrays = {key: value for key, value in state.items() if isinstance(value, np.ndarray)}
        plain = {key: value for key, value in state.items() if key not in arrays}
        image = BytesIO()  # HDF5 copes badly with a full disk, so it never meets one.
        with h5py.File(image, "w") as file:
            file.attrs.update(format=FORMAT, version=VERSION)
            file["header"] = np.bytes_(self._header())
            _write_arrays(file.create_group("arrays"), self.network.arrays)
            if state:
                file["state_header"] = np.bytes_(to_json(plain))
                _write_arrays(file.create_group("state"), arrays)
        write_atomically(Path(path), image.getvalue())

    @staticmethod
    def load(path: str | Path) -> "Model":
        with read_hdf5(path) as file:
            if file.attrs.get("format") != FORMAT:
                raise InputError(f"It is no model. {WANTED}")
            if file.attrs["version"] > VERSION:
                raise InputError(f"It has format {file.attrs['version']}, and this znn reads {VERSION}. Upgrade znn.")
            if file["header"].nbytes > MAX_HEADER_BYTES:
                raise InputError(f"Its header is over the limit of {MAX_HEADER_BYTES:,} bytes.")
            header = json.loads(file["header"][()])
            return Model.restore(Network.restore(header["network"], _datasets(file["arrays"])), header)

    def _header(self) -> bytes:
        return to_json(self.describe() | {"network": self.network.describe()})


def load_state(path: str | Path) -> dict[str, Any]:
    """The `state` that a model was saved with; empty if there was none."""
    with read_hdf5(path) as file:
        if "state" not in file:
            return {}
        arrays = {key: dataset[...] for key, dataset in _datasets(file["state"]).items()}
        return json.loads(file["state_header"][()]) | arrays


@contextmanager
def read_hdf5(path: str | Path) -> Iterator[h5py.File]:
    """Open a model without a lock, so that many jobs can. Any fault in reading it is reported with its name."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if not h5py.is_hdf5(path):
            raise InputError(f"{path} is no model, or is damaged. {WANTED}") from error
        raise InputError(f"{path} is damaged ({error}). Copy it again, or give another.") from error


def to_json(data: Any) -> bytes:
    """NumPy's numbers and arrays count as plain data."""
    return json.dumps(data, default=lambda value: value.tolist()).encode()


def _write_arrays(group: h5py.Group, arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        group.create_dataset(quote(name, safe=""), data=array, fletcher32=bool(array.ndim and array.size))


def _datasets(group: h5py.Group) -> dict[str, h5py.Dataset]:
    return {unquote(name): dataset for name, dataset in group.items()}
