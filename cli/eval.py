"""`znn eval`: scores of a prediction against the truth."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from ..engine.commands.options import EvaluateOptions, Scoring
from .display import show_json, show_table
from .options import Json, with_options

_SCORES = {
    "rand_f": "Rand F-score",
    "threshold": "  at threshold",
    "voxel_error": "Voxel error",
    "mean_dice": "Mean Dice, without class 0",
    "mean_iou": "Mean IoU, without class 0",
    "voi": "Variation of information, bits (0 is best)",
    "voi_split": "  from splits",
    "voi_merge": "  from merges",
    "rand_error": "Adapted Rand error",
    "f1": "Object F1 at IoU 0.5",
    "precision": "  precision",
    "recall": "  recall",
    "true_objects": "True objects",
    "found_objects": "Found objects",
    "matched_objects": "Matched objects",
    "rmse": "Root mean square error",
    "mae": "Mean absolute error",
    "bias": "Mean error",
    "psnr": "PSNR, dB",
    "r2": "R squared",
    "correlation": "Correlation",
    "sections": "Sections scored",
    "voxels": "Voxels scored",
}
_PLACES = {"file": "File", "frame": "Frame", "time_s": "Time, s"}
_CHIEF = {
    "rand_f": "Rand F-score",
    "mean_dice": "Mean Dice",
    "mean_iou": "Mean IoU",
    "voxel_error": "Voxel error",
    "voi": "VOI",
    "rand_error": "Rand error",
    "f1": "F1",
    "true_objects": "True objects",
    "found_objects": "Found objects",
    "rmse": "RMSE",
    "psnr": "PSNR, dB",
    "correlation": "Correlation",
}


@with_options(EvaluateOptions)
def eval(
    predictions: Annotated[
        list[str], typer.Argument(metavar="PREDICTION...", help="Probabilities, labels, ids, points or values.")
    ],
    truth: Annotated[
        str,
        typer.Argument(
            metavar="TRUTH", help="The true labels, ids, points or values. For many, a folder or a quoted pattern."
        ),
    ],
    task: Scoring = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Score a prediction or a segmentation against the truth."""
    from ..engine.commands.evaluate import evaluate

    scores = evaluate(predictions, truth, task, **options)
    (show_json if json else _show)(scores)


def _text(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:#.4g}"


def _show_volumes(total: Mapping[str, Any]) -> None:
    """Print a row with the chief scores for each file or frame, and one for their total."""
    places = [key for key in _PLACES if any(key in row for row in total["volumes"])]
    keys = [key for key in _CHIEF if key in total]
    rows = [*total["volumes"], {**total, places[0]: "total"}]
    cells = ([*(row.get(key, "") for key in places), *(_text(row.get(key)) for key in keys)] for row in rows)
    show_table([*map(_PLACES.__getitem__, places), *map(_CHIEF.__getitem__, keys)], cells)
    print()


def _show(scores: Mapping[str, Any]) -> None:
    if "volumes" in scores:
        _show_volumes(scores)
    names = _SCORES | ({"f1": "F1 of matched points"} if scores["task"] == "points" else {})
    show_table(
        [f"Scored as {scores['task']}", ""],
        ((name, _text(scores[key])) for key, name in names.items() if key in scores),
    )
    if "distance_voxels" in scores:
        print(
            "\nPoints match one to one within {:.3g}, {:.3g} and {:.3g} voxels along z, y and x.".format(
                *scores["distance_voxels"]
            )
        )
    if "classes" in scores:
        print()
        rows = ((value, *map(_text, row.values())) for value, row in scores["classes"].items())
        show_table(["Class", "Dice", "IoU", "True voxels", "Found voxels"], rows)
        if len(scores["classes"]) == 2:
            print("\nIf one class is membrane, --task membranes gives the Rand F-score.")
    if scores.get("truth_zero_voxels"):
        print(
            f"\nTruth 0 ({scores['truth_zero_voxels']:,} voxels) is left out of the variation of information and the "
            "Rand error.\nObjects found on it count against F1; if it means unlabelled, give --ignore 0."
        )
    if "worst_splits" in scores:
        _show_worst("Worst splits", "True id", "Found id", scores["worst_splits"])
        _show_worst("Worst merges", "Found id", "True id", scores["worst_merges"])


def _show_worst(title: str, whole: str, part: str, mistakes: list[dict[str, Any]]) -> None:
    rows = [
        (
            *(("", "") if n else (mistake["id"], f"{mistake['bits']:.3f}")),
            piece["id"],
            _text(piece["voxels"]),
            ",".join(map(str, piece["at"])),
        )
        for mistake in mistakes
        for n, piece in enumerate(mistake["pieces"])
    ]
    if rows:
        print()
        show_table([whole, "Bits", part, "Voxels", "At z,y,x"], rows, title)
