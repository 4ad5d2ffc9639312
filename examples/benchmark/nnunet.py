"""Compare `znn infer` with `nnUNetv2_predict -device cpu`: labels, geometry, time and memory of the whole command.

    python examples/benchmark/nnunet.py RESULTS/Dataset004_Hippocampus/TRAINER__PLANS__3d_fullres CASES OUT

CASES is a folder of NIfTI files named CASE_0000.nii.gz. Both tools must be on the PATH, and both run with their
defaults. For a cascade, nnU-Net runs once for each stage. znn runs twice, and the second run counts: on a new machine
the first compiles its kernels.
"""

import argparse
import json
import os
import resource
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import psutil


@dataclass
class Usage:
    """What some commands took, with all the processes that they started."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int  # Pages that processes share count once. It is sampled twice a second.

    def __str__(self) -> str:
        return f"{self.seconds:7.1f} s {self.cpu_seconds:7.1f} CPU s {self.peak_bytes / 1e6:7.0f} MB"


def measure(commands: list[list[str]], environment: dict[str, str]) -> Usage:
    """Run commands one after another."""
    began, cpu_before, peak = time.monotonic(), _children_cpu_seconds(), 0
    for command in commands:
        process = psutil.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):  # A process has just ended, or the wait has timed out.
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        if process.returncode:
            raise SystemExit(f"{command[0]} failed.")
    return Usage(time.monotonic() - began, _children_cpu_seconds() - cpu_before, peak)


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def nnunet_commands(folder: Path, cases: Path, out: Path, folds: list[str]) -> list[list[str]]:
    """Return the commands that predict with a configuration, after those of any stage before it."""
    trainer, plans, name = folder.name.split("__")
    command = ["nnUNetv2_predict", "-i", str(cases), "-o", str(out), "-d", folder.parent.name, "-tr", trainer]
    command += ["-p", plans, "-c", name, "-f", *folds, "-device", "cpu", "--disable_progress_bar"]
    if not (stage := json.loads((folder / "plans.json").read_text())["configurations"][name].get("previous_stage")):
        return [command]
    earlier = nnunet_commands(folder.with_name(f"{trainer}__{plans}__{stage}"), cases, out / stage, folds)
    return [*earlier, [*command, "-prev_stage_predictions", str(out / stage)]]


def agreement(ours: Path, theirs: Path) -> str:
    """Describe how two files of labels agree."""
    images = [nibabel.Nifti1Image.from_filename(path) for path in (ours, theirs)]
    first, second = (np.asarray(image.dataobj) for image in images)
    if first.shape != second.shape or not np.allclose(images[0].affine, images[1].affine, atol=1e-4):
        return "ANOTHER GEOMETRY"
    masks = [(first == value, second == value) for value in np.union1d(first, second)]
    dice = " ".join(f"{2 * (a & b).sum() / (a.sum() + b.sum()):.5f}" for a, b in masks)
    return f"same geometry, {(first != second).sum()} of {first.size} voxels differ, Dice by class {dice}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("folder", "cases", "out"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--folds", default="0,1,2,3,4")
    given = parser.parse_args()
    folder, ours, theirs = given.folder, given.out / "znn", given.out / "nnunet"
    theirs.mkdir(parents=True, exist_ok=True)

    command = ["znn", "infer", str(folder), str(given.cases), f"{ours}/", "--folds", given.folds, "--overwrite"]
    measure([command], {})
    znn = measure([command], {})
    commands = nnunet_commands(folder, given.cases, theirs, given.folds.split(","))
    nnunet = measure(commands, {"nnUNet_results": str(folder.parent.parent)})

    for path in sorted(theirs.glob("*.nii*")):
        print(f"{path.name}: {agreement(ours / path.name, path)}")
    print(f"nnU-Net {nnunet}\nznn     {znn}")
    by_clock, by_cpu = nnunet.seconds / znn.seconds, nnunet.cpu_seconds / znn.cpu_seconds
    print(f"znn is {by_clock:.1f}x as fast, and {by_cpu:.1f}x by CPU time.")


if __name__ == "__main__":
    main()
