"""What `plans.json` and `dataset.json` say about prediction, checked. The fields have the files' own names."""

import json
from math import nan, prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, AliasChoices, BaseModel, Field, ValidationError, model_validator

from ....errors import InputError
from ..archive import inside
from ..textfile import read_text

MAX_JSON_BYTES = 32 << 20  # A `dataset.json` may list every training case.
MAX_LEVELS = 16  # Of resolution: nnU-Net's stages.
MAX_BLOCKS = 64
MAX_KERNEL = 15
MAX_LABELS = 2048
MAX_PATCH_VOXELS = 1 << 26  # Five times the patch of nnU-Net's largest preset.

_INTENSITY_KEYS = "foreground_intensity_properties_per_channel", "foreground_intensity_properties_by_modality"

T = TypeVar("T")
Parsed = TypeVar("Parsed", bound=BaseModel)
Name = Annotated[str, Field(max_length=200)]
_Class = Annotated[Name, AfterValidator(lambda name: name.rpartition(".")[2])]  # Modules have moved between versions.
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Count = Annotated[int, Field(ge=1, le=MAX_BLOCKS)]
_Width = Annotated[int, Field(ge=1)]
_Side = Annotated[int, Field(ge=1, le=MAX_KERNEL)]
_Label = Annotated[int, Field(ge=0, lt=2**16)]
_ByAxis = Annotated[list[T], Field(min_length=2, max_length=3)]
_ByStage = Annotated[list[T], Field(max_length=MAX_LEVELS)]


class NormArguments(BaseModel, extra="forbid"):
    """The keywords of PyTorch's instance and batch normalisation."""

    eps: _Finite = 1e-5
    momentum: _Finite = 0.1
    affine: bool | None = None
    track_running_stats: bool | None = None


class NetworkArguments(BaseModel, extra="forbid"):
    """The keywords of `PlainConvUNet` and `ResidualEncoderUNet`. One number stands for every stage."""

    n_stages: Annotated[int, Field(ge=2, le=MAX_LEVELS)]
    features_per_stage: _ByStage[_Width] | _Width
    kernel_sizes: _ByStage[_ByAxis[_Side] | _Side] | _Side
    strides: _ByStage[_ByAxis[_Side] | _Side] | _Side
    depths: _ByStage[_Count] | _Count = Field(validation_alias=AliasChoices("n_conv_per_stage", "n_blocks_per_stage"))
    n_conv_per_stage_decoder: _ByStage[_Count] | _Count
    stem_channels: _Width | None = None
    conv_op: _Class
    conv_bias: bool = False
    norm_op: _Class | None = None
    norm_op_kwargs: NormArguments | None = None
    nonlin: _Class | None = None
    nonlin_kwargs: dict[Literal["inplace", "negative_slope", "alpha"], _Finite] | None = None
    nonlin_first: bool = False
    # None of these acts at prediction.
    dropout_op: Any = None
    dropout_op_kwargs: Any = None
    deep_supervision: Any = None


class Architecture(BaseModel):
    """A network's class, and its keywords, which are checked once the class is known."""

    network_class_name: _Class
    arch_kwargs: dict[str, Any]


class _OldArchitecture(BaseModel):
    """The keys that a configuration had in place of `architecture` up to nnU-Net 2.2."""

    UNet_class_name: _Class
    UNet_base_num_features: _Width
    unet_max_num_features: _Width
    conv_kernel_sizes: Any
    pool_op_kernel_sizes: Any
    n_conv_per_stage_encoder: _ByStage[_Count]
    n_conv_per_stage_decoder: Any
    patch_size: _ByAxis[int]

    def modernized(self) -> Architecture:
        stages, axes = range(len(self.n_conv_per_stage_encoder)), len(self.patch_size)
        arguments = {
            "n_stages": len(stages),
            "features_per_stage": [min(self.UNet_base_num_features << i, self.unet_max_num_features) for i in stages],
            "kernel_sizes": self.conv_kernel_sizes,
            "strides": self.pool_op_kernel_sizes,
            "n_conv_per_stage": self.n_conv_per_stage_encoder,
            "n_conv_per_stage_decoder": self.n_conv_per_stage_decoder,
            "conv_op": f"Conv{axes}d",
            "conv_bias": True,
            "norm_op": f"InstanceNorm{axes}d",
            "norm_op_kwargs": {"affine": True},
            "nonlin": "LeakyReLU",
        }
        return Architecture(network_class_name=self.UNet_class_name, arch_kwargs=arguments)


class ResamplingArguments(BaseModel, extra="forbid"):
    """The keywords of `resample_data_or_seg_to_shape`, with its defaults."""

    is_seg: bool = False
    order: Literal[0, 1, 3] = 3
    order_z: Literal[0, 1, 3] = 0
    force_separate_z: bool | None = False
    separate_z_anisotropy_threshold: Literal[3] = 3


class Configuration(BaseModel):
    """One configuration, such as `3d_fullres`, with all that it inherits. Axes are in transposed order."""

    # These name code. They come first, so that a refusal is about them and not about that code's keywords.
    preprocessor_name: Literal["DefaultPreprocessor"]
    resampling_fn_data: Literal["resample_data_or_seg_to_shape"]
    resampling_fn_probabilities: Literal["resample_data_or_seg_to_shape"]
    resampling_fn_seg: Literal["resample_data_or_seg_to_shape"]

    resampling_fn_data_kwargs: ResamplingArguments
    resampling_fn_probabilities_kwargs: ResamplingArguments
    resampling_fn_seg_kwargs: ResamplingArguments
    spacing: _ByAxis[Annotated[_Finite, Field(gt=0)]]
    patch_size: _ByAxis[_Width]
    normalization_schemes: list[Name]
    use_mask_for_norm: list[bool | None]
    architecture: Architecture
    previous_stage: Annotated[Name, Field(pattern=r"^[^/\\]+$")] | None = None

    @model_validator(mode="after")
    def _check_patch(self) -> Self:
        if len(self.spacing) != len(self.patch_size):
            raise ValueError("'spacing' and 'patch_size' differ in length")
        if prod(self.patch_size) > MAX_PATCH_VOXELS:
            raise ValueError(f"'patch_size' is over the limit of {MAX_PATCH_VOXELS:,} voxels")
        return self


class ForegroundIntensities(BaseModel):
    """The statistics of one channel within the training labels. Only the scheme for CT needs them."""

    mean: float = nan
    std: float = nan
    percentile_00_5: float = nan
    percentile_99_5: float = nan


class Plans(BaseModel):
    """The content of `plans.json`."""

    label_manager: Literal["LabelManager"] = "LabelManager"
    image_reader_writer: Name
    transpose_forward: tuple[int, int, int]
    transpose_backward: tuple[int, int, int]
    intensities: dict[str, ForegroundIntensities] = Field({}, validation_alias=AliasChoices(*_INTENSITY_KEYS))
    configurations: dict[str, dict[str, Any]]

    @model_validator(mode="after")
    def _check_axes(self) -> Self:
        forward, backward = self.transpose_forward, self.transpose_backward
        if sorted(backward) != [0, 1, 2] or [forward[axis] for axis in backward] != [0, 1, 2]:
            raise ValueError("'transpose_backward' does not undo 'transpose_forward'")
        return self

    def configuration(self, name: str, path: Path) -> Configuration:
        """Return a configuration of the plans at `path`. Each of its keys replaces the whole value that it inherits."""
        settings: dict[str, Any] = {}
        unused = dict(self.configurations)
        ancestor: Any = name
        while ancestor is not None:
            if not isinstance(ancestor, str) or ancestor not in unused:
                raise InputError(f"{path} lacks the configuration {str(ancestor)[:200]!r}, or it inherits from itself.")
            own = unused.pop(ancestor)
            settings.update({key: value for key, value in own.items() if key not in settings})
            ancestor = own.get("inherits_from")
        if "architecture" not in settings:
            settings["architecture"] = parsed(_OldArchitecture, settings, path).modernized()
        return parsed(Configuration, settings, path)


class DatasetDescription(BaseModel):
    """The content of `dataset.json`."""

    channel_names: Annotated[dict[str, Name], Field(min_length=1, max_length=MAX_LABELS)] = Field(
        validation_alias=AliasChoices("modality", "channel_names")
    )
    labels: Annotated[dict[Name, _Label | Annotated[list[_Label], Field(min_length=1)]], Field(max_length=MAX_LABELS)]
    regions_class_order: list[_Label] | None = None

    @property
    def members(self) -> dict[str, list[int]]:
        """The label values that each name stands for. `ignore` is never predicted, and is left out."""
        named = self.labels.items()
        return {name: each if isinstance(each, list) else [each] for name, each in named if name != "ignore"}

    @property
    def values(self) -> tuple[int, ...]:
        """Every label value in ascending order, which begins with the background's 0."""
        return tuple(sorted({value for values in self.members.values() for value in values}))

    @property
    def regions(self) -> list[str]:
        """The name of each output channel if those are regions, which may overlap. Otherwise it is empty."""
        has_regions = any(len(values) > 1 for values in self.members.values())
        return [name for name, values in self.members.items() if has_regions and any(values)]

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.labels.get("background") != 0 or len(self.values) < 2:
            raise ValueError("'labels' must have a 'background' of 0, and another label")
        if self.regions and len(self.regions) != len(self.regions_class_order or ()):
            raise ValueError("'regions_class_order' must have one entry for each region")
        return self


def read_json(kind: type[Parsed], folder: Path, name: str) -> Parsed:
    """Read and check one of the JSON files of a configuration's folder."""
    if not (path := inside(folder, name)).is_file():
        raise InputError(f"{folder} lacks {name}, which nnU-Net writes beside the folds. Copy the whole folder.")
    text = read_text(path, MAX_JSON_BYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {str(error)[:200]}. Copy it again.") from error
    return parsed(kind, content, path)


def parsed(kind: type[Parsed], content: Any, path: Path) -> Parsed:
    """Check content from the file at `path`, and refuse it by the name of the first key that is wrong."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:  # It is not chained: its text spells out the content, which may be vast.
        fault = error.errors(include_url=False)[0]
        keys = [str(part)[:80] for part in fault["loc"] if str(part).isidentifier() and part != "int"]
        key, value = ".".join(keys), fault["input"]
        if fault["type"] == "extra_forbidden":
            raise unsupported(path, "setting", key) from None
        if fault["type"] == "literal_error" and isinstance(value, str | int | float):
            raise unsupported(path, key, value) from None
        cause = fault["msg"].removeprefix("Value error, ")
        raise InputError(f"{path} is damaged{f' at {key!r}' if key else ''}: {cause}. Copy it again.") from None


def unsupported(path: Path, role: str, name: object) -> InputError:
    """Return the refusal of something that nnU-Net can do and znn cannot."""
    return InputError(f"{path} has the {role} {str(name)[:200]!r}, which znn cannot reproduce. Use nnUNetv2_predict.")
