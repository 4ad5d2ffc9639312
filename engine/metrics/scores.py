"""The types of what `evaluate` returns. A score that does not apply is None."""

from typing import TypedDict


class OneClass(TypedDict):
    """The agreement on one class, and its size in voxels."""

    dice: float | None
    iou: float | None
    true_voxels: int
    found_voxels: int


class Piece(TypedDict):
    """One of the parts into which an object is cut, with the z,y,x of a voxel inside it."""

    id: int
    voxels: int
    at: list[int]


class Mistake(TypedDict):
    """A true object that is split, or a found one that merges others, with its share of the VOI in bits."""

    id: int
    bits: float
    pieces: list[Piece]


class Evaluation(TypedDict, total=False):
    """The result of `evaluate`. Its `task` says which group of scores it has."""

    task: str
    voxels: int  # The number that were scored.
    voxel_error: float  # For classes and membranes.

    # For many volumes, the scores are the total of `volumes`. Each of those has the three keys that apply to it.
    volumes: list["Evaluation"]
    file: str
    frame: int
    time_s: float

    # Classes. The means leave out class 0.
    mean_dice: float | None
    mean_iou: float | None
    classes: dict[str, OneClass]

    # Membranes: the Rand F-score, the threshold at which it was taken, and the number of sections scored.
    rand_f: float
    threshold: float
    sections: int

    # Instances: variation of information in bits, adapted Rand error, and matches at an IoU of 0.5.
    voi: float | None
    voi_split: float | None
    voi_merge: float | None
    rand_error: float | None
    f1: float | None
    precision: float | None
    recall: float | None
    matched_objects: int
    true_objects: int
    found_objects: int
    truth_zero_voxels: int
    worst_splits: list[Mistake]
    worst_merges: list[Mistake]

    # Points have F1, precision, recall and the counts, from matches within these z,y,x radii.
    distance_voxels: list[float]

    # Values: errors in the truth's units. PSNR is in dB, over the truth's range.
    rmse: float
    mae: float
    bias: float
    psnr: float | None
    r2: float | None
    correlation: float | None
