"""A whole job on made-up data, with the command for each stage."""

import shlex
import subprocess
from io import BytesIO
from pathlib import Path

import h5py

from ...datasets.synthetic import cells
from ..base.files import WINDOWS, write_atomically
from ..base.progress import log
from ..inference.api import predict
from ..metrics.scores import Evaluation
from ..training.api import train
from .evaluate import evaluate
from .segment import segment

SHAPES = {"train": (80, 96, 96), "test": (64, 96, 96)}
VOXEL_UM = 0.02


def run_demo(folder: Path, steps: int, threads: int | None = None) -> Evaluation:
    """Train, predict and segment in `folder`, and return the scores on the test volume. A second call resumes."""
    names = ("cells.h5", "run", "affinities.h5", "objects.tif")
    data, run, affinities, objects = (folder / name for name in names)
    is_ours = data.exists()
    if not is_ours:
        log.info(f"Making two volumes of synthetic cells in {data}.")
        _write_cells(data)
    image, label, test, truth = (f"{data}:/{part}/{name}" for part in SHAPES for name in ("raw", "label"))

    _show("train", "--image", image, "--label", label, "--task", "affinities", "--steps", steps, "--out", run)
    train(image=image, label=label, task="affinities", steps=steps, out=run, threads=threads, if_changed="refuse")
    _show("infer", run, test, affinities)
    predict(run, test, affinities, threads=threads, overwrite=is_ours)
    _show("segment", affinities, objects)
    segment(affinities, objects, threads=threads, overwrite=is_ours)
    _show("eval", objects, truth, "--task", "instances")
    return evaluate(objects, truth, "instances")


def _show(*words: object) -> None:
    join = subprocess.list2cmdline if WINDOWS else shlex.join
    log.info(f"\n$ znn {join([str(word) for word in words])}")


def _write_cells(path: Path) -> None:
    content = BytesIO()
    with h5py.File(content, "w") as file:
        for seed, (part, shape) in enumerate(SHAPES.items()):
            for name, voxels in zip(("raw", "label"), cells(shape, seed), strict=True):
                file.create_dataset(f"{part}/{name}", data=voxels).attrs["element_size_um"] = [VOXEL_UM] * 3
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())
