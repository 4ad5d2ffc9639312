"""Which configuration, folds and checkpoints a path stands for. Only the names of files are looked at.

nnU-Net's results are `DatasetNNN_Name/TRAINER__PLANS__CONFIGURATION/fold_N/checkpoint_final.pth`.
"""

import re
from collections.abc import Sequence
from os.path import abspath
from pathlib import Path

from ....base.progress import log
from ....errors import InputError
from ..archive import inside

CHECKPOINTS: tuple[str, ...] = ("checkpoint_final.pth", "checkpoint_best.pth", "checkpoint_latest.pth")
"""In order of preference."""
_FOLD = re.compile(r"fold_(\d{1,4}|all)")


def is_results(path: Path) -> bool:
    """Tell whether a path is a dataset's results, a configuration's, a fold's, or one checkpoint."""
    if path.is_dir():
        path = Path(abspath(path))
        return bool(_folds(path.parent if _FOLD.fullmatch(path.name) else path) or _configurations(path))
    return path.suffix.lower() == ".pth"


def find_checkpoints(path: Path, folds: Sequence[str] | None) -> tuple[Path, dict[str, Path]]:
    """Return the configuration's folder, and the checkpoint of each fold to use.

    Without `folds`, those are the fold that `path` lies in, or else all the numbered ones, or else the fold `all`.
    """
    path, names = Path(abspath(path)), CHECKPOINTS
    if path.is_file():
        path, names = path.parent, (path.name,)
    if fold := _FOLD.fullmatch(path.name):
        path, folds = path.parent, folds or [fold[1]]
    elif names != CHECKPOINTS:
        raise InputError(
            f"{path / names[0]} holds weights but no network. If it is nnU-Net's, give its results folder, with "
            "plans.json and the folds. Export any other PyTorch model to ONNX."
        )
    folder = path if _folds(path) else _only_configuration(path)
    if not (folder / "plans.json").exists() and (folder / "plans.pkl").exists():
        raise InputError(f"{folder} is from nnU-Net v1, and znn reads those of v2. Run it with nnU-Net v1.")
    present = _folds(folder)
    if missing := [fold for fold in folds or () if fold not in present]:
        raise InputError(f"{folder} has no fold_{missing[0]}. Choose --folds from: {', '.join(present)}.")
    numbered = [fold for fold in present if fold != "all"]
    for name in names:
        for wanted in [folds] if folds else [numbered, [fold for fold in present if fold == "all"]]:
            found = {fold: file for fold in wanted if (file := inside(folder, f"fold_{fold}/{name}")).is_file()}
            if found and (len(found) == len(wanted) or not folds):
                if name != names[0]:
                    log.warning(f"The training in {folder} has not finished, so {name} stands in for {names[0]}.")
                if left_out := [fold for fold in wanted if fold not in found]:
                    log.warning(f"These folds of {folder} have no {name}, and are left out: {', '.join(left_out)}.")
                return folder, found
    raise InputError(f"{folder} lacks {names[0]} in a fold among {', '.join(folds or present)}. Finish its training.")


def find_previous_stage(folder: Path, stage: str, folds: Sequence[str] | None) -> tuple[Path, dict[str, Path]]:
    """Return what `find_checkpoints` does for the stage before `folder` in a cascade, with `folds` if it has those."""
    folder = folder.resolve()
    previous = inside(folder.parent, f"{folder.name.rpartition('__')[0]}__{stage}")
    if not (previous.is_dir() and _folds(previous)):
        raise InputError(
            f"{folder.name} is the last stage of a cascade, and needs the results of {stage}. Put them in {previous}."
        )
    return find_checkpoints(previous, folds if set(folds or ()) <= set(_folds(previous)) else None)


def _folds(folder: Path) -> list[str]:
    """Return the names of a folder's folds, such as "0" and "all", in order. Other tools' folds do not count."""
    if not (any(folder.glob("plans.*")) or any(folder.glob("fold_*/*.pth"))):
        return []
    matches = (_FOLD.fullmatch(each.name) for each in folder.glob("fold_*") if each.is_dir())
    return sorted((match[1] for match in matches if match), key=lambda fold: (fold == "all", len(fold), fold))


def _configurations(dataset: Path) -> list[Path]:
    return sorted(each for each in dataset.glob("*__*__*") if _folds(each))


def _only_configuration(dataset: Path) -> Path:
    found = _configurations(dataset)
    if len(found) > 1:
        names = ", ".join(each.name for each in found)
        raise InputError(f"{dataset} holds {len(found)} trained configurations. Give the folder of one: {names}.")
    if not found:
        raise InputError(f"{dataset} holds no folds of nnU-Net. Give the folder that has plans.json and fold_0.")
    return inside(dataset, found[0].name)
