"""`znn infer`: predict whole volumes with a trained model."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..engine.base.options import Option
from ..engine.base.shared_options import ZNN, DryRun
from ..engine.inference.options import PredictOptions
from .forecast import show_forecasts
from .options import with_options


@with_options(PredictOptions)
def infer(
    model: Annotated[
        Path | None,
        typer.Argument(
            metavar="MODEL",
            help="A run folder, model.h5, nnU-Net folder, bioimage.io package, .onnx file or ZNN checkpoint; or "
            "ZNN's .cfg. Several, joined by commas or as a quoted pattern, are averaged.",
        ),
    ] = None,
    volumes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="VOL OUT",
            help="Volumes (FILE, FILE:/DATASET, a URL, a folder, a quoted pattern), then the output: .h5, .zarr, .tif, "
            ".nii.gz, .nrrd, .mrc, .png or .precomputed. For several, it is a folder or a quoted name with a * in it.",
        ),
    ] = None,
    dry_run: DryRun = False,
    config: Annotated[str | Path | None, Option("The .cfg file.", "FILE", ZNN, flags=("-c", "--config"))] = None,
    net: Annotated[
        str | None, Option("A checkpoint in place of forward_net.", "FILE", ZNN, flags=("-n", "--net"))
    ] = None,
    samples: Annotated[str | None, Option("Such as 1,3-5.", "SAMPLES", ZNN, flags=("-r", "--range"))] = None,
    **options: Any,
) -> None:
    """Predict whole volumes with a trained model. The same command again resumes its work."""
    if model and model.suffix.lower() == ".cfg" and not config:
        config, model = model, None
    if config and not model and not volumes:
        if dry_run or options.keys() & {"roi", "mask", "labels", "workers", "scheduler", "slurm"}:
            raise typer.BadParameter("--roi, --mask, --labels, --dry-run and workers need znn infer MODEL VOL OUT.")
        from ..engine.legacy.api import forward

        forward(config, net=net, samples=samples, **options)
    elif config or net or samples:
        raise typer.BadParameter("-c, -n and -r go with one ZNN .cfg file, which names its own volumes and outputs.")
    elif not model or not volumes or len(volumes) < 2:
        raise typer.BadParameter("give a model, a volume and an output: znn infer MODEL VOL OUT")
    elif (
        options.get("folds")
        and len(volumes) > 2
        and any(each.isdigit() and not Path(each).exists() for each in volumes)
    ):
        raise typer.BadParameter("join the folds with commas, as in --folds 0,1. Write a new folder named 1 as ./1")
    else:
        from ..engine.inference.api import forecast, predict_many

        if dry_run:
            show_forecasts(forecast(model, volumes[:-1], volumes[-1], **options))
        else:
            predict_many(model, volumes[:-1], volumes[-1], **options)
