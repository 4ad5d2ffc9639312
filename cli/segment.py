"""`znn segment`: affinities or probabilities to object ids."""

from typing import Annotated, Literal

import typer

from .forecast import show_forecasts
from .options import DryRun, Mask, Memory, Overwrite, Roi, Scheduler, Slurm, Threads, Workers
from .reading import Axes, Channels, VoxelSize, numbers, reading_options


def segment(
    prediction: Annotated[str, typer.Argument(help="FILE or FILE:/DATASET: affinities or class probabilities.")],
    out: Annotated[str, typer.Argument(help="The ids, as .h5, .zarr, .tif or .nii.")],
    threshold: Annotated[
        float | None,
        typer.Option(help="Higher splits more. Default: what did best on the model's validation data."),
    ] = None,
    min_size: Annotated[int | None, typer.Option(help="Voxels in the smallest object.")] = None,
    min_peak: Annotated[float | None, typer.Option(help="What an object's surest voxel must reach.")] = None,
    background: Annotated[
        float | None, typer.Option(help="Voxels with affinities up to this get id 0. With 0, objects fill all space.")
    ] = None,
    sections: Annotated[
        bool | None, typer.Option("--sections/--no-sections", help="Keep each object within one section.")
    ] = None,
    only: Annotated[
        int | None, typer.Option("--class", help="Segment this class. Default: all but the lowest.")
    ] = None,
    task: Annotated[
        Literal["affinities", "classes"] | None, typer.Option(help="What the channels are, if the file does not say.")
    ] = None,
    offsets: Annotated[
        str | None, typer.Option(metavar="'Z,Y,X;Z,Y,X;...'", help="Each channel's neighbour, such as -1,0,0.")
    ] = None,
    channels: Channels = None,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    threads: Threads = None,
    memory: Memory = None,
    roi: Roi = None,
    mask: Mask = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    slurm: Slurm = None,
) -> None:
    """Turn affinities or probabilities into object ids. The same command again resumes its work."""
    from ..datasets.volume import open_volume
    from ..engine.analysis import api

    forecast = api.segment(
        open_volume(prediction, **reading_options(axes, voxel_size, channels), expected_channels=3),
        out,
        task=task,
        threshold=threshold,
        background=background,
        min_size=min_size,
        min_peak=min_peak,
        sections=sections,
        offsets=[numbers(part, int, "--offsets") or [] for part in offsets.split(";")] if offsets else None,
        only=only,
        threads=threads,
        memory=memory,
        roi=roi,
        mask=mask,
        dry_run=dry_run,
        overwrite=overwrite,
        workers=workers,
        scheduler=scheduler,
        slurm=slurm,
    )
    if dry_run:
        show_forecasts([forecast])
