"""The settings of training, each declared once for the command line, TOML files and Python.

A new setting is one more field here. Checkpoints store settings by these names, and one that a checkpoint lacks is
taken to have had its default. So a new setting must default to what znn does without it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from math import isfinite
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, Union, get_args

from ..base import shared_options as shared
from ..base.options import Option
from ..base.shared_options import Integers, MachineOptions, PathName, ReadingOptions, VolumeLike
from ..errors import InputError, suggest
from ..tasks import TASK_NAMES

if TYPE_CHECKING:
    from ..networks.model import Model
    from ..networks.network import Network

DATA, LABELS, RUN, NETWORK, OPTIMISER = "Data", "Meaning of the labels", "Run", "Network and patches", "Optimiser"
LOCAL = ("out", "threads", "memory", "volumes", "validation")
"""These settings may differ from one MPI rank to the next."""
FREE = (*LOCAL, "minutes", "steps", "accumulate", "save_every", "profile", "dry_run")
"""These settings may change when a run resumes, and all others identify it. Volumes may move, but not change."""

Augmentation = Literal[
    "flip", "transpose", "rotate", "scale", "elastic", "intensity", "gamma", "fading", "noise", "blur", "misalign",
    "missing", "empty",
]  # fmt: skip
LossName = Literal["square", "square-square", "binomial", "softmax", "dice"]


def _number(wanted: str, is_allowed: Callable[[float], bool]) -> Callable[[Any], float]:
    """Return a parser of finite numbers in a range, which `wanted` puts in words."""

    def parse(given: Any) -> float:
        if isinstance(given, bool) or not (isinstance(given, int | float) and isfinite(given) and is_allowed(given)):
            raise ValueError(wanted)
        return float(given)

    return parse


_positive = _number("a number above 0", lambda x: x > 0)
_not_negative = _number("a number of 0 or more", lambda x: x >= 0)
_share = _number("a number from 0 to 1", lambda x: 0 <= x <= 1)
_up_to_half = _number("a number from 0 to 0.5", lambda x: 0 <= x <= 0.5)


def _seconds(given: Any) -> float:
    if isinstance(given, str) and (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([smh]?)", given.strip())):
        given = float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)
    return _number("seconds, or a time such as 30s, 5m or 1h", lambda x: x >= 0)(given)


def _widths(given: Any) -> tuple[int, ...]:
    if min(widths := shared.integers(given), default=1) < 1:
        raise ValueError("whole numbers above 0")
    return widths


def _binning(given: Any) -> tuple[int, ...]:
    factors = shared.integers(given)
    if len(factors) not in (1, 3) or not all(1 <= factor <= 32 for factor in factors):
        raise ValueError("one number for y and x, or three as Z,Y,X, each from 1 to 32")
    return factors if len(factors) == 3 else (1, *factors, *factors)


def _names(kind: str, choices: Any) -> Callable[[Any], tuple[str, ...]]:
    """Return a parser of lists of the words in the Literal `choices`. The text 'none' is an empty list."""

    def parse(given: Any) -> tuple[str, ...]:
        names = () if given == "none" else shared.names(given)
        if unknown := [name for name in names if name not in get_args(choices)]:
            raise InputError(f"There is no {kind} '{unknown[0]}'. {suggest(unknown[0], get_args(choices))}")
        return names

    return parse


def _offsets(given: Any) -> Any:
    return given if isinstance(given, str) and given in ("short", "long") else shared.offsets(given)


def _placement(given: Any) -> Any:
    return given if isinstance(given, str) and given == "centre" else shared.position(given)


def _tables(given: Any) -> list[Mapping[str, Any]]:
    if not (isinstance(given, Sequence) and all(isinstance(each, Mapping) for each in given)):
        raise ValueError("a list of tables, each with an image and a label")
    return list(given)


def _each(text: str, metavar: str = "VOL") -> Option:
    return Option(text, metavar, DATA, repeats=True)


Image = VolumeLike | Sequence[VolumeLike] | Mapping[str, VolumeLike | Sequence[VolumeLike]]
"""A volume, a list of volumes to stack as channels, or a table of those by the names of the network's inputs."""
Images = Image | Sequence[Image] | None
Labels = VolumeLike | Sequence[VolumeLike | None] | None
Placements = Integers | Sequence[Integers | None] | None


class LabelledVolume(TypedDict, total=False):
    """One image with its labels, as an entry of `volumes` or `validation`."""

    image: Image
    label: VolumeLike
    mask: VolumeLike | None
    """Of the label's shape, and 0 where the label is unknown."""
    offset: Annotated[Integers | None, Option(parse=_placement, flags=("--label-offset",))]
    """The z,y,x voxel of the image at which a label crop starts. With 'centre', the voxels at (n - 1) // 2 coincide."""


class LabelOptions(TypedDict, total=False):
    """The labelled volumes. Each flag is shorthand for one column of the tables in `volumes` or `validation`."""

    image: Annotated[Images, _each("FILE, FILE:/DATASET or a folder of sections. For several, repeat or quote a *.")]
    label: Annotated[Labels, _each("One for each image: a class or an id for each voxel, or a table of points.")]
    mask: Annotated[Labels, _each("One for each label, 0 where it is unknown.")]
    label_offset: Annotated[Placements, _each("Where each label crop starts, counted from 0.", "Z,Y,X")]
    val_image: Annotated[Images, _each("Validate on these, and hold out nothing.")]
    val_label: Annotated[Labels, _each("One for each validation image.")]
    val_mask: Annotated[Labels, _each("One for each validation label.")]
    val_label_offset: Annotated[Placements, _each("One for each validation label.", "Z,Y,X")]
    volumes: Annotated[Sequence[LabelledVolume] | None, Option(parse=_tables, default=(), flags=("volumes",))]
    validation: Annotated[Sequence[LabelledVolume] | None, Option(parse=_tables, default=(), flags=("validation",))]


class UnseededOptions(LabelOptions, ReadingOptions, MachineOptions, total=False):
    """All settings of training but `seed`, a name that ZNN's config files use for starting weights."""

    holdout: Annotated[float | None, Option("Kept for validation. Default: 0.1.", "SHARE", DATA, _up_to_half)]
    """0 trains on everything. None keeps a parent model's validation voxels, or a tenth."""
    normalize: Annotated[str | None, Option("For intensities, as in znn infer. Default: structure.", "RULE", DATA)]

    task: Annotated[
        str | None,
        Option("What the network learns. Inferred if the labels make it plain.", None, LABELS, choices=TASK_NAMES),
    ]
    zero: Annotated[Literal["background", "unlabelled"] | None, Option("What label 0 means.", None, LABELS)]
    ignore: Annotated[int | None, Option("A label value that means unknown.", "VALUE", LABELS)]
    boundary: bool | None
    """Whether the classes are ZNN's two channels [label > 0, label = 0], whatever the ids."""
    corrections: Annotated[
        Literal["yes", "no"] | None,
        Option("Whether the labels only correct the model in --net. Default: if they are few.", None, LABELS),
    ]
    strokes: Annotated[
        Literal["yes", "no"] | None,
        Option("Whether to train as for brush strokes. Default: if the labels look so.", None, LABELS),
    ]
    offsets: Annotated[
        str | Sequence[Integers] | shared.Shaped | None,
        Option("Affinities: short, long (default), or 'Z,Y,X Z,Y,X ...'.", "WHICH", LABELS, _offsets),
    ]
    """An affinity channel joins voxel v to v + offset. 'short' is (-1, 0, 0), (0, -1, 0), (0, 0, -1)."""

    out: Annotated[PathName | None, Option("The run's folder. The same command again resumes it.", "RUN", RUN)]
    minutes: Annotated[float | None, Option("Wall time for the whole command. Default: 10.", "M", RUN, _positive)]
    steps: Annotated[int | None, Option("A number of steps instead, reproducible bit for bit.", "N", RUN, least=1)]
    save_every: Annotated[str | float | None, Option("Between checkpoints. Default: 60s.", "TIME", RUN, _seconds, 60.0)]
    dry_run: Annotated[bool, shared.switch("Show the plan and its costs, and draw patches.", RUN)]

    net: Annotated[
        Union[PathName, "Network", "Model", None],
        Option("A preset, a .toml or .znn network, or a model to fine-tune.", "NET", NETWORK),
    ]
    widths: Annotated[
        int | Integers | None, Option("The channels at each level of a U-Net preset.", "N,...", NETWORK, _widths)
    ]
    stem: Annotated[
        Literal["full", "half"] | None, Option("The resolution at which unet begins. Default: measured.", None, NETWORK)
    ]
    bin: Annotated[
        int | Integers | None, Option("Average so many voxels into one. Default: measured.", "Z,Y,X", NETWORK, _binning)
    ]
    """One number bins y and x. The model does the binning, so its results have the volume's own voxels."""
    weights: Annotated[
        PathName | None,
        Option("Start the layers of the same names from this model.", "MODEL", NETWORK, flags=("--weights", "-s")),
    ]
    patch: Annotated[Integers | None, Option("The network's input size.", "Z,Y,X", NETWORK, shared.sizes)]
    output_patch: Annotated[Integers | None, Option("Or its output size.", "Z,Y,X", NETWORK, shared.sizes)]
    batch: Annotated[int | None, Option("Patches in each batch.", "N", NETWORK, least=1)]
    accumulate: Annotated[
        int | None, Option("Batches in each step, for each MPI rank. Default: 1.", "N", NETWORK, default=1, least=1)
    ]
    mirror: Annotated[bool | None, Option(default=True)]
    """Whether patches may see a mirror image beyond the volume's faces. If not, labels too near a face go unused."""
    augment: Annotated[
        str | Sequence[str] | None,
        Option("The augmentations to use, or none.", "NAME,...", NETWORK, _names("augmentation", Augmentation)),
    ]
    all_symmetries: Annotated[
        bool, shared.switch("Flip and turn freely, even if classes seem to differ in direction or side.", NETWORK)
    ]

    loss: Annotated[
        str | Sequence[str] | None,
        Option(f"Of {', '.join(get_args(LossName))}. They are added.", "NAME,...", OPTIMISER, _names("loss", LossName)),
    ]
    malis: Annotated[Literal["plain", "constrained"] | None, Option("Add the MALIS loss.", None, OPTIMISER)]
    balance: Annotated[
        Literal["auto", "none", "global", "patch"] | None,
        Option("Weights for rare classes.", None, OPTIMISER, default="auto"),
    ]
    """'global' and 'patch' are ZNN's weights. Only 'auto' also draws more patches from rare classes."""
    reduction: Annotated[Literal["labelled", "patch"] | None, Option(default="labelled")]
    """The loss is summed, then divided by the number of labelled output voxels, or of all output voxels."""
    optimizer: Annotated[
        Literal["muon", "adamw", "sgd"] | None, Option("Default: muon, or adamw to fine-tune.", None, OPTIMISER)
    ]
    rate: Annotated[float | None, Option("The peak learning rate.", "R", OPTIMISER, _positive)]
    momentum: Annotated[float | None, Option("Default: 0.9.", "M", OPTIMISER, _share, 0.9)]
    weight_decay: Annotated[float | None, Option("Default: 0.05, or 0 for sgd.", "D", OPTIMISER, _not_negative)]
    schedule: Annotated[Literal["decay", "step"] | None, Option(default="decay")]
    """With 'decay', the learning rate warms up and then falls to 0 at the budget's end. With 'step', it is multiplied
    by `anneal_factor` after every `anneal_every` steps."""
    anneal_factor: Annotated[float | None, Option(parse=_share, default=1.0, flags=("anneal_factor",))]
    anneal_every: Annotated[int | None, Option(default=100, least=1)]
    average: Annotated[bool | None, Option(default=True)]
    """Whether the model is a moving average of the weights."""

    memory: Annotated[
        str | float | None,
        Option("For each process, such as 4GB. Default: 80% of the machine's.", "SIZE", shared.MACHINE),
    ]
    profile: shared.Profile


class TrainOptions(UnseededOptions, total=False):
    """The keywords of `train` and `Trainer`. A setting that is None has its default, or is chosen from the data."""

    seed: Annotated[int | None, Option("For the weights and the patches. Default: 0.", "S", RUN, default=0, least=0)]
