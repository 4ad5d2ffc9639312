"""A network with all that is needed to use it, and the HDF5 file that holds both."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

import h5py
import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from ..errors import InputError
from .checked_hdf5 import WANTED, member, read_array, read_hdf5, stored_arrays, write_array, write_hdf5
from .geometry import MAX_FIELD
from .network import Network
from .steps import AppendLabels, SlidingWindow, Step
from .steps.checks import MAX_STEPS, check_channels, check_order

FORMAT = "znn-model"
VERSION = 2
"""The newest format. A model is written in the oldest one whose readers use it rightly: see `Model.version`."""
MAX_HEADER_BYTES = 8_000_000
FIRST_KEYS = (
    "task", "classes", "offsets", "normalize", "intensities", "voxel_size", "segmentation", "patch", "fixed_size",
    "details",
)  # fmt: skip
"""The settings that every file holds. Journals and results store a digest of them, in this order: never change it."""
MAX_FOLDS = 100
MAX_STAGES = 4
_WITH_ARRAYS = ("network", "folds", "previous")  # The fields that are not plain data.
_FORMAT_1_TASKS = ("classes", "affinities", "values")
_ZYX = Field(min_length=3, max_length=3)
_Whole = Annotated[int, Field(ge=-(2**63), lt=2**64)]
_Side = Annotated[int, Field(gt=0, le=MAX_FIELD)]
_Length = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Name = Annotated[str, Field(pattern=r"^\w+$")]
_Setting = bool | _Whole | float | str | list[_Whole | float] | None  # What an attribute of a prediction can hold.


@dataclass(frozen=True)
class Model:
    """A network with its task, normalisation and other settings.

    Change one with `dataclasses.replace`. None means unknown, as most things are for an imported network.
    """

    network: Network
    task: _Name | None = None  # The name of a task in `engine/tasks`.
    classes: tuple[_Whole, ...] | None = None  # Each channel's label value. One channel is the higher of two.
    offsets: tuple[Annotated[tuple[_Whole, ...], _ZYX], ...] | None = None  # Voxel v holds its edge to v + offset.
    normalize: str | None = None  # The rule for intensities, as `--normalize` takes it.
    intensities: dict[str, list[float]] | None = None  # Statistics of each channel of the training images.
    voxel_size: Annotated[tuple[_Length, ...], _ZYX] | None = None  # In nm.
    segmentation: dict[_Name, _Setting] = field(default_factory=dict)  # What did best in validation, as a threshold.
    patch: Annotated[tuple[_Side, ...], _ZYX] | None = None  # The input size in training, or at export.
    fixed_size: bool = False  # The network is right only for inputs of size `patch`.
    details: dict[str, Any] = field(default_factory=dict)  # Any other plain data, such as scores.
    # Along each of z, y and x: channel c of a mirrored volume's result is ± channel |n| - 1 of the mirrored
    # result, where n is entry c. A z,y,x vector has (1, -2, 3) along y. None for an axis that must not be mirrored.
    mirrors: Annotated[tuple[tuple[int, ...] | None, ...], _ZYX] | None = None
    before: tuple[Step, ...] = ()  # What is done to a volume, in order, after the rule `normalize` if there is one.
    after: tuple[Step, ...] = ()  # What is done to the network's output, once its patches and folds are averaged.
    window: SlidingWindow | None = None  # If set, the network runs on patches of size `patch`, whatever its layers.
    folds: tuple[Network, ...] = ()  # Further networks with the same layers. Their outputs are averaged with its own.
    previous: "Model | None" = None  # The stage before it in a cascade, whose labels the step `AppendLabels` takes.

    @property
    def image_channels(self) -> int:
        """The number of channels that a volume must have."""
        appended = sum(len(step.values) for step in self.before if isinstance(step, AppendLabels))
        return self.network.input_channels - appended

    @property
    def version(self) -> int:
        """The format of its file.

        Readers of format 1 lack steps, `mirrors`, the rule `structure`, some settings of `segment` and most tasks.
        """
        if self.before or self.after or self.window or self.folds or self.previous:
            return 2
        if self.task not in (None, *_FORMAT_1_TASKS) or "structure" in (self.normalize or ""):
            return 2
        if any(map(self.segmentation.get, ("smoothing", "split") if self.task == "classes" else ("overlap",))):
            return 2
        unchanged = tuple(range(1, self.network.output_channels + 1))
        return 1 if all(turn and tuple(turn) == unchanged for turn in self.mirrors or ()) else 2

    def describe(self) -> dict[str, Any]:
        """Return all but the networks, as plain data for `restore`."""
        settings = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _WITH_ARRAYS}
        steps = {place: [step.describe() for step in settings[place]] for place in ("before", "after")}
        return settings | steps | {"window": self.window and asdict(self.window)}

    def check_steps(self) -> None:
        """Raise InputError unless the steps suit their places, one another and the network."""
        check_order(self.before, self.after)
        if self.image_channels < 1 or any(isinstance(step, AppendLabels) for step in self.before) != bool(
            self.previous
        ):
            raise InputError("A cascade needs a previous stage, the step 'append_labels' and input channels for it.")
        check_channels(self.before, self.image_channels)
        check_channels(self.after, self.network.output_channels)
        if any(fold.describe() != self.network.describe() for fold in self.folds):
            raise InputError("A model's folds must all have the same layers. Give other networks as several models.")
        if (self.folds and not self.window) or (self.window and not self.patch):
            raise InputError("A model with folds needs a 'window', and one with a 'window' needs a 'patch'.")
        if self.previous:
            self.previous.check_steps()

    @staticmethod
    def restore(network: Network, description: Mapping[str, Any]) -> "Model":
        """Make a model from a network and the result of `describe`.

        Each setting is checked against its field's type, and other keys are passed over.
        """
        kinds: dict[str, Any] = {f.name: f.type for f in fields(Model) if f.name not in _WITH_ARRAYS}
        kinds["before"] = kinds["after"] = Annotated[tuple[dict[str, Any], ...], Field(max_length=MAX_STEPS)]
        settings = {}
        for key in kinds.keys() & description.keys():
            try:
                settings[key] = _adapter(kinds[key]).validate_python(description[key])
                if key in ("before", "after"):
                    settings[key] = tuple(map(Step.restore, settings[key]))
            except ValidationError as error:
                raise _damaged(key, error) from error
        if settings.get("intensities") and not settings["intensities"].keys() >= {"mean", "std"}:
            raise InputError("Its 'intensities' is damaged: it must hold 'mean' and 'std'. Give another model.")
        for turn in settings.get("mirrors") or ():
            if turn is not None and sorted(map(abs, turn)) != list(range(1, network.output_channels + 1)):
                raise InputError("Its 'mirrors' is damaged: it must name each output channel once. Give another model.")
        return Model(network, **settings)

    def fingerprint(self) -> str:
        """Return a digest of the layers, arrays and settings.

        A later setting counts only where it is not at its default.
        """
        settings, defaults = self.describe(), Model(self.network).describe()
        later = sorted(key for key in settings if key not in FIRST_KEYS and settings[key] != defaults[key])
        identity = {key: settings[key] for key in (*FIRST_KEYS, *later)}
        digest = sha256(to_json(identity | {"network": self.network.describe()}))
        for network in (self.network, *self.folds):
            for array in network.arrays.values():
                digest.update(array.data)
        if self.previous:
            digest.update(self.previous.fingerprint().encode())
        return digest.hexdigest()

    def save(self, path: str | Path, state: Mapping[str, Any] | None = None) -> None:
        """Replace `path` atomically. A checkpoint's `state` holds arrays and plain data, for `load_state`."""
        self.check_steps()
        with write_hdf5(path) as file:
            file.attrs.update(format=FORMAT, version=self.version)
            _write_stage(file, self)
            if state:
                arrays = {key: value for key, value in state.items() if isinstance(value, np.ndarray)}
                _write(file, "state_header", {key: state[key] for key in state if key not in arrays}, "state", arrays)

    @staticmethod
    def load(path: str | Path) -> "Model":
        """Read a model file, and refuse it if it is damaged or of a newer format."""
        with read_hdf5(path) as file:
            # The value of `format` is not read: it lies in a heap that has no checksum, where damage can hang HDF5.
            if "format" not in file.attrs or "version" not in file.attrs:
                raise InputError(f"It is no model. {WANTED}")
            if file.attrs["version"] > VERSION:
                raise InputError(
                    f"It has format {file.attrs['version']}, and this znn reads up to {VERSION}. Upgrade znn."
                )
            model = _read_stage(file, MAX_STAGES)
            model.check_steps()
            return model


def load_state(path: str | Path, arrays: bool = True) -> dict[str, Any]:
    """Return the `state` that a model was saved with, or without `arrays` only its plain data.

    Empty if there was none.
    """
    with read_hdf5(path) as file:
        if not {"state", "state_header"}.intersection(file):
            return {}
        stored = stored_arrays(member(file, "state")) if arrays else {}
        return json.loads(read_array(member(file, "state_header")).item()) | {
            key: np.asarray(stored[key]) for key in stored
        }


def to_json(data: Any) -> bytes:
    """Encode plain data, which includes NumPy's numbers and arrays."""
    return json.dumps(data, default=lambda value: value.tolist()).encode()


@cache
def _adapter(kind: Any) -> TypeAdapter:
    """Return the validator for a setting of this type."""
    return TypeAdapter(kind)


def _write_stage(group: h5py.Group, model: Model) -> None:
    """Write a model into a group, and the previous stage of its cascade into a group within that."""
    header = model.describe() | {"network": model.network.describe(), "folds": len(model.folds)}
    _write(group, "header", header | {"previous": bool(model.previous)}, "arrays", model.network.arrays)
    for number, fold in enumerate(model.folds, 1):
        _write_arrays(group, f"fold_{number}", fold.arrays)
    if model.previous:
        _write_stage(group.create_group("previous"), model.previous)


def _read_stage(group: h5py.Group, stages: int) -> Model:
    """Read what `_write_stage` wrote: a cascade of at most so many `stages`."""
    if member(group, "header").nbytes > MAX_HEADER_BYTES:
        raise InputError(f"Its header is over the limit of {MAX_HEADER_BYTES:,} bytes.")
    header = json.loads(read_array(group["header"]).item())
    if (lost := set(FIRST_KEYS) - header.keys()) and header.keys() - {each.name for each in fields(Model)}:
        raise ValueError(f"the key '{min(lost)}' is garbled")
    if header.get("folds", 0) >= MAX_FOLDS or (header.get("previous") and stages == 1):
        raise InputError(f"It is over the limit of {MAX_FOLDS} folds, or that of {MAX_STAGES} stages.")
    names = ["arrays", *(f"fold_{number + 1}" for number in range(header.get("folds", 0)))]
    network, *folds = (Network.restore(header["network"], stored_arrays(member(group, name))) for name in names)
    _check_types(network)
    previous = _read_stage(member(group, "previous"), stages - 1) if header.get("previous") else None
    return replace(Model.restore(network, header), folds=tuple(folds), previous=previous)


def _write(
    parent: h5py.Group, header: str, plain: Mapping[str, Any], group: str, arrays: Mapping[str, np.ndarray]
) -> None:
    write_array(parent, header, np.bytes_(to_json(plain)))
    _write_arrays(parent, group, arrays)


def _write_arrays(parent: h5py.Group, group: str, arrays: Mapping[str, np.ndarray]) -> None:
    datasets = parent.create_group(group)
    for name, array in arrays.items():
        write_array(datasets, name, array)


def _check_types(network: Network) -> None:
    """Refuse a setting such as a stride of 1.5, which JSON can hold and which would fail only when the network runs."""
    settings: list[Any] = [("inputs", dict[str, int], network.inputs)]
    for layer in network.all_layers:
        checked = (each for each in fields(layer) if each.name != "step")
        settings += [(f"{layer.name}.{each.name}", each.type, getattr(layer, each.name)) for each in checked]
    for name, kind, value in settings:
        try:
            _adapter(kind).validate_python(value, strict=True)
        except ValidationError as error:
            raise _damaged(name, error) from error


def _damaged(key: str, error: ValidationError) -> InputError:
    return InputError(f"Its '{key}' is damaged: {error.errors()[0]['msg']}. Give another model.")
