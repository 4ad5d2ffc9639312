"""The options of `segment`, `evaluate`, `measure` and `show`, for Python and the command line alike."""

from collections.abc import Sequence, Set
from typing import TYPE_CHECKING, Annotated, Literal, TypedDict, Union

from ..base import shared_options as shared
from ..base.options import Option
from ..base.shared_options import READING, Integers, Shaped, integers, numbers, offsets, position
from ..tasks import TASK_NAMES

if TYPE_CHECKING:
    from ..networks.model import Model

Scoring = Annotated[
    Literal["classes", "membranes", "instances", "points", "values"] | None,
    Option("Which scores. Default: what the prediction records."),
]
Ignore = Annotated[
    float | str | Sequence[float] | Set[float] | Shaped | None,
    Option("A true value that means unknown. May repeat.", "VALUE", parse=numbers, default=(), repeats=True),
]


class SegmentOptions(shared.RegionOptions, shared.ReadingOptions, shared.WorkerOptions, total=False):
    """The keywords of `segment`. A setting that is not given comes from the prediction's attributes."""

    model: Union["Model", shared.PathName, None]  # It says what an array of its predictions holds.
    threshold: Annotated[float | None, Option("From 0 to 1; higher splits more. Default: what did best in validation.")]
    min_size: Annotated[int | None, Option("Voxels in the smallest object.")]
    min_peak: Annotated[float | None, Option("What an object's surest voxel must reach.")]
    smoothing: Annotated[float | None, Option("The sigma of a Gaussian that smooths the prediction first, in pixels.")]
    split: Annotated[
        bool | None, Option("Separate touching objects of a class at their necks.", flags=("--split/--no-split",))
    ]
    background: Annotated[
        float | None, Option("Voxels with affinities up to this get id 0. With 0, objects fill all space.")
    ]
    sections: Annotated[
        bool | None, Option("Keep each object within one section.", flags=("--sections/--no-sections",))
    ]
    only: Annotated[
        int | Integers | None,
        Option(
            "Segment this class. May repeat. Default: all but the lowest.",
            "VALUE",
            parse=integers,
            flags=("--class",),
            repeats=True,
        ),
    ]
    overwrite: shared.Overwrite
    task: Annotated[str | None, Option("What its channels are.", panel=READING, choices=TASK_NAMES)]
    offsets: Annotated[
        str | Sequence[Integers] | Shaped | None,
        Option("Each channel's neighbour, such as -1,0,0.", "'Z,Y,X ...'", READING, offsets),
    ]


class EvaluateOptions(TypedDict, total=False):
    """The keywords of `evaluate`."""

    mask: Annotated[shared.VolumeLike | None, Option("0 where the truth is unknown.", "VOL")]
    roi: shared.Roi
    ignore: Ignore
    offset: Annotated[Integers | None, Option("Where a smaller truth starts.", "Z,Y,X", parse=position)]
    classes: Annotated[int | Integers | None, Option("The true value of each channel.", "A,B,...", parse=integers)]
    threshold: Annotated[float | None, Option("Between two classes, or for segmenting first.", "T")]
    membrane: Annotated[int | None, Option("The true value of membranes. Default: found from the truth.", "VALUE")]
    distance: Annotated[
        str | float | Sequence[float] | None,
        Option("Points match within this: pixels, 2um, or Z,Y,X voxels. Default: the objects' radius.", "D"),
    ]
    image: Annotated[shared.VolumeLike | None, Option("The image that tables of points belong to.", "VOL")]
    channels: shared.Channels
    axes: shared.Axes
    truth_axes: Annotated[str | None, Option("The same for the truth and the mask.", "ORDER", READING)]


class MeasureOptions(shared.RegionOptions, shared.ReadingOptions, shared.WorkerOptions, total=False):
    """The keywords of `measure`. Its `channels` are those of the image."""

    image: Annotated[shared.VolumeLike | None, Option("Add this image's intensities within each object.", "VOL")]
    task: Annotated[
        Literal["instances", "classes"] | None,
        Option("Whether each value is an object or a class. Default: what the file records, or else objects."),
    ]
    summary: Annotated[shared.PathName | None, Option("Save the summary too.", "FILE.csv")]
    meshes: Annotated[shared.PathName | None, Option("Save each object's surface here, as ID.obj.", "FOLDER")]
    mesh_ids: Annotated[int | Integers | None, Option("Only the meshes of these ids.", "ID,...", parse=integers)]
    overwrite: shared.Overwrite
    offset: Annotated[Integers | None, Option("Where the objects start in a larger image.", "Z,Y,X", READING, position)]
    image_axes: Annotated[str | None, Option("The image's axes in stored order.", "ORDER", READING)]


class ShowOptions(shared.ReadingOptions, total=False):
    """The keywords of `show`. Its `axes`, `voxel_size` and `channels` are those of the image."""

    truth: Annotated[shared.VolumeLike | None, Option("Compare the result with this, and draw its mistakes.", "VOL")]
    at: Annotated[
        Integers | None, Option("The voxel where the sections cross. Default: the middle.", "Z,Y,X", parse=position)
    ]
    roi: shared.Roi
    sheet: Annotated[int | None, Option("Draw this many sections along z instead.", "N", least=1)]
    contrast: Annotated[
        str | Sequence[float] | None, Option("The image's values of black and white.", "LOW,HIGH", parse=numbers)
    ]
    opacity: Annotated[
        float | None, Option("A factor on the colours' strength. 0 leaves only outlines.", "F", default=1.0, least=0)
    ]
    pixels: Annotated[
        int | None, Option("About how wide the sections are together. Default: 1400.", "N", default=1400, least=200)
    ]
    mask: Annotated[shared.VolumeLike | None, Option("0 where the truth is unknown.", "VOL")]
    ignore: Ignore
    overwrite: shared.Overwrite
    task: Annotated[
        Literal["instances", "classes", "probabilities", "values"] | None,
        Option("What the result holds.", panel=READING),
    ]
    offset: Annotated[
        Integers | None, Option("Where a smaller result starts in the image.", "Z,Y,X", READING, position)
    ]
    result_channels: Annotated[
        int | Integers | None, Option("The result's channels to draw.", "C,...", READING, integers)
    ]
    classes: Annotated[
        Integers | None, Option("The class of each channel of the result.", "A,B,...", READING, integers)
    ]
    result_axes: Annotated[str | None, Option("The result's axes in stored order.", "ORDER", READING)]
    truth_offset: Annotated[
        Integers | None, Option("Where a smaller truth starts in the image.", "Z,Y,X", READING, position)
    ]
    truth_axes: Annotated[str | None, Option("The truth's axes in stored order.", "ORDER", READING)]
