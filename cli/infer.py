"""`znn infer`"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .forecast import show_forecasts
from .options import (
    MACHINE,
    ZNN,
    Algorithm,
    DryRun,
    Dtype,
    Mask,
    Memory,
    Overwrite,
    Profile,
    Roi,
    Scheduler,
    Slurm,
    Threads,
    Workers,
    option,
    triple,
)
from .reading import Axes, Channels, VoxelSize, reading_options

IMPORTED = "Models from other tools"


def infer(
    model: Annotated[
        Path | None,
        typer.Argument(metavar="MODEL", help="A run folder, model.h5, .onnx file or ZNN checkpoint; or ZNN's .cfg."),
    ] = None,
    volumes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="VOL OUT",
            help="Volumes (FILE, FILE:/DATASET, a folder of sections, a quoted pattern), then the output: .h5, .zarr, "
            ".tif or .nii.gz. For several volumes it is a folder, or a quoted name with a * in it.",
        ),
    ] = None,
    roi: Roi = None,
    mask: Mask = None,
    flips: Annotated[bool, typer.Option("--flips", help="Average over mirror images: up to 8 times the work.")] = False,
    resample: Annotated[bool, typer.Option("--resample", help="Run at the model's voxel size.")] = False,
    uint8: Annotated[bool, typer.Option("--uint8", help="Store probabilities as 0 to 255.")] = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    axes: Axes = None,
    voxel_size: VoxelSize = None,
    channels: Channels = None,
    normalize: Annotated[
        str | None,
        option(
            IMPORTED,
            "RULE",
            "content, none, standard, section, unit, symmetric, percentile or MEAN,STD. Default: the model's.",
        ),
    ] = None,
    output_function: Annotated[
        Literal["sigmoid", "softmax"] | None, option(IMPORTED, None, "Turn a network's logits into probabilities.")
    ] = None,
    patch: Annotated[str | None, option(IMPORTED, "Z,Y,X", "Input size, with instance or group normalisation.")] = None,
    overlap: Annotated[float | None, option(IMPORTED, "SHARE", "How far such patches overlap. Default: 0.25.")] = None,
    threads: Threads = None,
    memory: Memory = None,
    tile: Annotated[
        str | None, option(MACHINE, "Z,Y,X", "Output voxels computed at a time. It never changes the result.")
    ] = None,
    dtype: Dtype = None,
    algorithm: Algorithm = None,
    profile: Profile = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    slurm: Slurm = None,
    config: Annotated[Path | None, option(ZNN, "FILE", "The .cfg file.", "-c", "--config")] = None,
    net: Annotated[Path | None, option(ZNN, "FILE", "A checkpoint in place of forward_net.", "-n", "--net")] = None,
    samples: Annotated[str | None, option(ZNN, "SAMPLES", "Such as 1,3-5.", "-r", "--range")] = None,
) -> None:
    """Predict whole volumes with a trained model. The same command again resumes its work."""
    options: dict[str, Any] = {
        "tile": triple(tile, "--tile"),
        "memory": memory,
        "roi": roi,
        "mask": mask,
        "workers": workers,
        "scheduler": scheduler,
        "slurm": slurm,
        "normalize": normalize,
        "output_function": output_function,
        "patch": triple(patch, "--patch"),
        "overlap": overlap,
        "flips": flips,
        "resample": resample,
        "uint8": uint8,
        "overwrite": overwrite,
        "threads": threads,
        "dtype": dtype,
        "algorithm": algorithm,
        "profile": profile,
        **reading_options(axes, voxel_size, channels),
    }
    options = {name: value for name, value in options.items() if value is not None and value is not False}
    if model and model.suffix.lower() == ".cfg" and not config:
        config, model = model, None
    if config and not model and not volumes:
        if dry_run or options.keys() & {"roi", "mask", "workers", "scheduler", "slurm"}:
            raise typer.BadParameter("--roi, --mask, --dry-run and workers need the form znn infer MODEL VOL OUT.")
        from ..engine.legacy.api import forward

        forward(config, net=net, samples=samples, **options)
    elif config or net or samples:
        raise typer.BadParameter("-c, -n and -r go with one ZNN .cfg file, which names its own volumes and outputs.")
    elif not model or not volumes or len(volumes) < 2:
        raise typer.BadParameter("give a model, a volume and an output: znn infer MODEL VOL OUT")
    elif dry_run:
        from ..engine.inference.api import forecast

        show_forecasts(forecast(model, volumes[:-1], volumes[-1], **options))
    else:
        from ..engine.inference.api import predict_many

        predict_many(model, volumes[:-1], volumes[-1], **options)
