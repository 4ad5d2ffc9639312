"""What znn needs of a package's description, checked, and in one form for formats 0.4 and 0.5."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from ....errors import InputError
from ...geometry import MAX_FIELD
from ...steps.casting import WholeType

ValueType = Literal["float32", "float64"] | WholeType
_Size = Annotated[int, Field(ge=0, le=MAX_FIELD)]
_Id = Annotated[str, Field(max_length=100, validation_alias=AliasChoices("id", "name"))]  # Format 0.4 says `name`.
_Some = Field(min_length=1, max_length=64)
_TYPES = {"b": "batch", "c": "channel", "i": "index", "t": "time", "z": "space", "y": "space", "x": "space"}


class FileEntry(BaseModel):
    """A file that the description names."""

    source: str
    sha256: str | None = None


_File = Annotated[FileEntry, BeforeValidator(lambda given: {"source": given} if isinstance(given, str) else given)]


class OnnxEntry(FileEntry):
    """The ONNX file, and the one that holds its weights if they are apart."""

    external_data: _File | None = None


class Processing(BaseModel):
    """One step of a tensor's pre- or post-processing."""

    id: _Id
    kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class TensorEntry:
    """An input or an output. Each tuple but `processing` has an entry for each axis, in the array's order."""

    id: str
    axes: str  # Letters of "nczyx". A time axis is z, and an index is the channels if there are no others.
    axis_ids: tuple[str, ...]  # What its steps call the axes.
    sizes: tuple[int, ...]  # The fixed or the smallest size, or 0 where it follows from another tensor's.
    is_fixed: bool  # Whether it has one size only.
    halo: tuple[int, ...]
    dtype: ValueType
    processing: tuple[Processing, ...]
    test: FileEntry | None

    @property
    def space(self) -> str:
        """The letters of its spatial axes, in its order."""
        return self.axes.replace("n", "").replace("c", "")

    def in_space(self, values: Sequence[int], missing: int) -> tuple[int, ...]:
        """Pick the three values for space out of one for each axis. A 2D tensor's start with `missing`."""
        return (missing, *(value for axis, value in zip(self.axes, values, strict=True) if axis in "zyx"))[-3:]


@dataclass(frozen=True)
class PackageEntry:
    """A whole description."""

    name: str
    version: str  # Of the format.
    inputs: list[TensorEntry]
    outputs: list[TensorEntry]
    onnx: OnnxEntry


def parse_description(data: Any) -> PackageEntry:
    """Check a description's plain data. Keys that have no bearing on the result are passed over."""
    if not isinstance(data, dict) or not {"format_version", "type", "weights"} & data.keys():
        raise InputError("It is no description of a bioimage.io model. Check that it is the right file.")
    if data.get("type", "model") != "model":
        raise InputError(f"It describes a resource of type {str(data['type'])[:40]!r}. Give one of type 'model'.")
    version = str(data.get("format_version"))[:20]
    if (series := version.split(".")[:2]) not in (["0", "4"], ["0", "5"]):
        raise InputError(
            f"It has the format_version {version!r}, and znn reads 0.4 and 0.5. Convert it with bioimageio.core."
        )
    if isinstance(weights := data.get("weights"), dict) and not weights.get("onnx"):
        found = ", ".join(str(key)[:40] for key in weights if weights[key])[:200] or "none"
        raise InputError(
            f"It has no ONNX weights (it has {found}), and znn runs no code from a model. If you trust the package, "
            "add them: from PyTorch with `bioimageio add-weights`, or from TensorFlow with tf2onnx."
        )
    try:
        package = _Package04.model_validate(data) if series[1] == "4" else _Package05.model_validate(data)
    except ValidationError as error:
        raise InputError(
            f"Its description is wrong at {first_fault(error)}. Check it with `bioimageio test`."
        ) from None
    inputs, outputs = package.tensors()
    return PackageEntry(str(data.get("name") or "")[:128], version, inputs, outputs, package.weights.onnx)


def first_fault(error: ValidationError) -> str:
    """Say where and how the data were wrong."""
    fault = error.errors()[0]
    place = ".".join(str(part)[:40] for part in fault["loc"] if "[" not in str(part))
    return f"'{place}': {fault['msg']}"


def _letters(name: str, types: Sequence[str], ids: Sequence[str]) -> str:
    """Return a letter of "nczyx" for each axis. Spatial axes with other ids count as z, y and x in their order."""
    roles = {"batch": "n", "channel": "c"} | ({} if "channel" in types else {"index": "c"})
    space = ["z" if kind == "time" else each for kind, each in zip(types, ids, strict=True) if kind not in roles]
    usual = list("zyx"[-len(space) :])
    named = iter(space if sorted(space) == sorted(usual) else usual)
    letters = "".join(roles.get(kind) or next(named, "?") for kind in types)
    if len(space) not in (2, 3) or len(set(letters)) < len(letters):
        raise InputError(
            f"Its tensor {name!r} has the axes {', '.join(ids)}. znn runs models from images to images, with two or "
            "three axes besides batch and channels. Run it with bioimageio.core."
        )
    return letters


class _Weights(BaseModel):
    onnx: OnnxEntry


class _Tensor(BaseModel):
    id: _Id
    steps: list[Processing] | None = Field(None, validation_alias=AliasChoices("preprocessing", "postprocessing"))


class _Shape04(BaseModel):
    min: list[_Size] = []


class _Tensor04(_Tensor):
    axes: Annotated[str, Field(pattern="^[bitczyx]+$")]
    shape: list[_Size] | _Shape04
    halo: list[_Size] | None = None
    data_type: ValueType = "float32"

    def entry(self, test: FileEntry | None) -> TensorEntry:
        zeros = [0] * len(self.axes)
        sizes, halo = self.shape if isinstance(self.shape, list) else self.shape.min or zeros, self.halo or zeros
        if not len(sizes) == len(halo) == len(zeros):
            raise InputError(f"The shape and halo of its tensor {self.id!r} must have a number for each of its axes.")
        axes = _letters(self.id, [_TYPES[axis] for axis in self.axes], self.axes)
        is_fixed, steps = isinstance(self.shape, list), tuple(self.steps or ())
        return TensorEntry(
            self.id, axes, tuple(self.axes), tuple(sizes), is_fixed, tuple(halo), self.data_type, steps, test
        )


class _Package04(BaseModel):
    inputs: Annotated[list[_Tensor04], _Some]
    outputs: Annotated[list[_Tensor04], _Some]
    test_inputs: list[_File] = []
    test_outputs: list[_File] = []
    weights: _Weights

    def tensors(self) -> tuple[list[TensorEntry], list[TensorEntry]]:
        inputs, outputs = (
            [tensor.entry(tests[i] if i < len(tests) else None) for i, tensor in enumerate(tensors)]
            for tensors, tests in ((self.inputs, self.test_inputs), (self.outputs, self.test_outputs))
        )
        return inputs, outputs


class _Size05(BaseModel):
    min: _Size = 0


class _Axis05(BaseModel):
    type: Literal["batch", "channel", "index", "time", "space"]
    id: Annotated[str, Field(max_length=100)] | None = None
    size: _Size | _Size05 | None = None
    channel_names: list[Any] = []
    halo: _Size = 0


class _Data05(BaseModel):
    type: ValueType | None = None


class _Tensor05(_Tensor):
    axes: Annotated[list[_Axis05], _Some]
    data: _Data05 | Annotated[list[_Data05], Field(min_length=1)] = _Data05()
    test_tensor: _File | None = None

    def entry(self) -> TensorEntry:
        ids = tuple(axis.id or ("x" if axis.type == "space" else axis.type) for axis in self.axes)
        sizes = [axis.size or len(axis.channel_names) for axis in self.axes]
        return TensorEntry(
            self.id,
            _letters(self.id, [axis.type for axis in self.axes], ids),
            ids,
            tuple(size if isinstance(size, int) else size.min for size in sizes),
            all(isinstance(size, int) for size in sizes),
            tuple(axis.halo for axis in self.axes),
            (self.data[0] if isinstance(self.data, list) else self.data).type or "float32",
            tuple(self.steps or ()),
            self.test_tensor,
        )


class _Package05(BaseModel):
    inputs: Annotated[list[_Tensor05], _Some]
    outputs: Annotated[list[_Tensor05], _Some]
    weights: _Weights

    def tensors(self) -> tuple[list[TensorEntry], list[TensorEntry]]:
        return [each.entry() for each in self.inputs], [each.entry() for each in self.outputs]
