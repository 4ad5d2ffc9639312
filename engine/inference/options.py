"""The options of `znn infer`, which are the keywords of `predict` and of `Predictor`."""

from typing import Annotated, Literal

from ..base.options import Option
from ..base.shared_options import (
    IMPORTED,
    MACHINE,
    ChosenOutputs,
    Folds,
    Integers,
    MachineOptions,
    Overwrite,
    Profile,
    ReadingOptions,
    RegionOptions,
    WorkerOptions,
    sizes,
    switch,
)

_RULES = "structure, content, none, standard, section, unit, symmetric, percentile or MEAN,STD. Default: the model's."


class VolumeOptions(RegionOptions, ReadingOptions, total=False):
    """The options that may differ between the volumes of one `Predictor`."""

    overwrite: Overwrite


class PredictOptions(VolumeOptions, WorkerOptions, MachineOptions, total=False):
    """All options of a prediction."""

    labels: Annotated[
        bool | None,
        Option("Write the winning class's value for each voxel, not probabilities.", flags=("--labels/--no-labels",)),
    ]
    flips: Annotated[
        bool | None,
        Option("Average over mirror images: up to 8 times the work.", flags=("--flips/--no-flips",)),
    ]
    folds: Folds
    resample: Annotated[bool, switch("Run at the model's voxel size.")]
    uint8: Annotated[bool, switch("Store probabilities as 0 to 255.")]
    keep_type: Annotated[bool, switch("Store a restored image in its input's type, rounded and clipped.")]
    normalize: Annotated[str | None, Option(_RULES, "RULE", IMPORTED)]
    outputs: ChosenOutputs
    output_function: Annotated[
        Literal["sigmoid", "softmax"] | None, Option("Turn a network's logits into probabilities.", panel=IMPORTED)
    ]
    patch: Annotated[
        Integers | None, Option("Input size, with instance or group normalisation.", "Z,Y,X", IMPORTED, sizes)
    ]
    overlap: Annotated[
        float | None, Option("How far such patches overlap. Default: the model's, or 0.25.", "SHARE", IMPORTED)
    ]
    tile: Annotated[
        Integers | None,
        Option("Output voxels computed at a time. It never changes the result.", "Z,Y,X", MACHINE, sizes),
    ]
    profile: Profile
