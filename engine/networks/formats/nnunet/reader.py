"""From a results folder of nnU-Net v2 to a model with the steps of `nnUNetv2_predict`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BaseModel, Field

from ....base.progress import log
from ....errors import InputError
from ... import steps
from ...model import MAX_FOLDS, MAX_STAGES, Model
from ..pth import open_pth
from .layout import find_checkpoints, find_previous_stage
from .plans import Configuration, DatasetDescription, Name, Plans, ResamplingArguments, parsed, read_json, unsupported
from .unet import UNet

_STOCK_TRAINER = re.compile(
    r"""nnUNet_Trainer_BS8 | nnUNetTrainer(_?(
        [0-9]+ep(ochs?)? | NoMirroring | onlyMirror01 | NoDeepSupervision | Benchmark | noDataLoading
        | DA5 | (DA)?(Seg)?[Oo]rd0 | NoDA | noDummy2DDA | probabilisticOversampling(_0[0-9]{2})?
        | warmup | CosAnneal | ((Vanilla)?Adam|Adan)([13]en[134])?
        | DiceLoss | DiceCELoss_noSmooth | CELoss | Topk10Loss(LS01)? | DiceTopK10Loss
    ))*""",
    re.VERBOSE,
)
"""nnU-Net's own trainers that change only training. Which axes they mirror is stored in the checkpoint."""
_BATCH_NORM_TRAINER = "nnUNetTrainerBN"
_SPACING_FROM: dict[str, Literal["mm", "header", "json", "picture"]] = {
    "SimpleITKIO": "mm",
    "SimpleITKIOWithReorient": "mm",
    "NibabelIO": "header",
    "NibabelIOWithReorient": "header",
    "Tiff3DIO": "json",
    "NaturalImage2DIO": "picture",
}
_STEP_SIZE = 0.5  # Of a patch. It is the default of `nnUNetv2_predict`.


class _Training(BaseModel):
    """What a checkpoint says about how it was trained."""

    trainer_name: Name
    configuration: Name = Field(validation_alias=AliasPath("init_args", "configuration"))
    inference_allowed_mirroring_axes: Annotated[tuple[Literal[0, 1, 2], ...], Field(max_length=3)] | None = None


def read_results(path: Path, folds: Sequence[str] | None = None) -> Model:
    """Read the results of a dataset, a configuration or a fold, or one checkpoint. `folds` are such as "0" or "all"."""
    return _read_stage(*find_checkpoints(path, folds), folds, MAX_STAGES)


def _read_stage(folder: Path, checkpoints: dict[str, Path], folds: Sequence[str] | None, stages: int) -> Model:
    """Read one configuration, and the stages before it in a cascade of at most so many `stages`."""
    if len(checkpoints) > MAX_FOLDS or not stages:
        raise InputError(f"{folder} is over the limit of {MAX_FOLDS} folds, or that of {MAX_STAGES} stages.")
    plans, path = read_json(Plans, folder, "plans.json"), folder / "plans.json"
    dataset = read_json(DatasetDescription, folder, "dataset.json")
    first, *others = checkpoints.values()
    with open_pth(first) as checkpoint:
        training = parsed(_Training, checkpoint, first)
        has_batch_norm = training.trainer_name == _BATCH_NORM_TRAINER
        if not (has_batch_norm or _STOCK_TRAINER.fullmatch(training.trainer_name)):
            raise unsupported(first, "custom trainer", training.trainer_name)
        configuration = plans.configuration(training.configuration, path)
        before, after = _steps_before(plans, configuration, dataset, path), _steps_after(configuration, dataset, path)
        stage = configuration.previous_stage
        earlier = find_previous_stage(folder, stage, folds) if stage else None
        channels = len(dataset.channel_names) + (len(dataset.values) - 1 if stage else 0)
        unet = UNet(configuration, channels, len(dataset.regions or dataset.values), has_batch_norm, path)
        networks = [unet.trained(checkpoint, first)]
    for other in others:
        with open_pth(other) as checkpoint:
            if parsed(_Training, checkpoint, other) != training:
                raise InputError(f"{other} was not trained as {first} was. Choose folds that agree with --folds.")
            networks.append(unet.trained(checkpoint, other))
    window = _window(training, len(configuration.patch_size), first)
    log.info(f"nnU-Net {training.configuration}, with the fold(s) {', '.join(checkpoints)}.")
    model = Model(
        networks[0],
        task=None if dataset.regions else "classes",
        classes=None if dataset.regions else dataset.values,
        patch=unet.patch,
        mirrors=_mirrors(window, unet.patch, unet.network.output_channels),
        details=_details(training, dataset, list(checkpoints)),
        before=before,
        after=after,
        window=window,
        folds=tuple(networks[1:]),
    )
    model = replace(model, previous=earlier and _read_stage(*earlier, folds, stages - 1))
    model.check_steps()
    return model


def _steps_before(
    plans: Plans, configuration: Configuration, dataset: DatasetDescription, path: Path
) -> tuple[steps.Step, ...]:
    if (reader := plans.image_reader_writer) not in _SPACING_FROM:
        raise unsupported(path, "image reader", reader)
    channels = range(len(dataset.channel_names))
    if min(len(configuration.normalization_schemes), len(configuration.use_mask_for_norm)) < len(channels):
        raise InputError(f"{path} does not normalise all {len(channels)} channels of dataset.json. Copy both again.")
    z, y, x = [None, *configuration.spacing][-3:]
    interpolation = _interpolation(configuration.resampling_fn_data_kwargs, False, path)
    before = [
        *([steps.NanToZero()] if reader.startswith("SimpleITK") else []),
        steps.Reorient(order=plans.transpose_forward, anatomical=reader.endswith("WithReorient")),
        steps.CropToNonzero(),
        *(step for channel in channels for step in _normalization(channel, plans, configuration, path)),
        steps.Resample(spacing=(z, y, x), spacing_from=_SPACING_FROM[reader], **interpolation),
    ]
    if configuration.previous_stage:
        interpolation = _interpolation(configuration.resampling_fn_seg_kwargs, True, path)
        before.append(steps.AppendLabels(values=dataset.values[1:], **interpolation))
    return tuple(before)


def _normalization(channel: int, plans: Plans, configuration: Configuration, path: Path) -> list[steps.Step]:
    """Return the steps of one channel's scheme."""
    only = (channel,)
    match scheme := configuration.normalization_schemes[channel]:
        case "ZScoreNormalization":
            return [steps.Standardize(channels=only, masked=bool(configuration.use_mask_for_norm[channel]))]
        case "CTNormalization":
            known = plans.intensities.get(str(channel))
            if not (known and all(map(isfinite, vars(known).values()))):
                raise InputError(f"{path} lacks the intensities that channel {channel} needs as CT. Copy it again.")
            clip = steps.Clip(channels=only, low=known.percentile_00_5, high=known.percentile_99_5)
            return [clip, steps.Standardize(channels=only, mean=known.mean, std=known.std)]
        case "RescaleTo01Normalization":
            return [steps.ScaleRange(channels=only)]
        case "RGBTo01Normalization":
            return [steps.Standardize(channels=only, mean=0.0, std=255.0)]
        case "NoNormalization":
            return []
    raise unsupported(path, "normalisation scheme", scheme)


def _steps_after(configuration: Configuration, dataset: DatasetDescription, path: Path) -> tuple[steps.Step, ...]:
    interpolation = _interpolation(configuration.resampling_fn_probabilities_kwargs, False, path)
    back = steps.ResampleBack(**interpolation, float16=True)
    if dataset.regions:
        return back, steps.Sigmoid(), steps.ToLabels(values=tuple(dataset.regions_class_order or ()), regions=True)
    # Where the labels skip a value, nnU-Net writes the winner's index. Its own checks refuse to train on those.
    return back, steps.Softmax(), steps.ToLabels(values=dataset.values)


def _interpolation(arguments: ResamplingArguments, of_labels: bool, path: Path) -> dict[str, Any]:
    """Return the settings of a step that resamples."""
    if arguments.is_seg != of_labels:
        raise unsupported(path, "setting", f"is_seg: {arguments.is_seg}")
    if of_labels and (arguments.order == 3 or arguments.order_z):
        raise unsupported(path, "orders for resampling labels", f"{arguments.order}, {arguments.order_z}")
    separate_z = {None: "anisotropic", True: "always", False: "never"}[arguments.force_separate_z]
    return {"order": arguments.order, "order_z": arguments.order_z, "separate_z": separate_z}


def _window(training: _Training, axes: int, path: Path) -> steps.SlidingWindow:
    """Return the sliding window for patches of 2 or 3 `axes`, which are what the checkpoint's mirror axes count."""
    mirrored = tuple(axis + 3 - axes for axis in training.inference_allowed_mirroring_axes or ())
    if max(mirrored, default=0) > 2 or len(set(mirrored)) < len(mirrored):
        raise InputError(f"{path} is damaged: its mirroring axes do not suit a {axes}D network. Copy it again.")
    return steps.SlidingWindow(scheme="nnunet", overlap=1 - _STEP_SIZE, mirror_axes=mirrored)


def _mirrors(window: steps.SlidingWindow, patch: Sequence[int], channels: int) -> tuple[Any, ...] | None:
    """Return `Model.mirrors` if the trainer spared an axis, as is done where classes tell left from right."""
    unchanged = tuple(range(1, channels + 1))
    mirrors = tuple(unchanged if axis in window.mirror_axes or side == 1 else None for axis, side in enumerate(patch))
    return None if all(mirrors) else mirrors


def _details(training: _Training, dataset: DatasetDescription, folds: list[str]) -> dict[str, Any]:
    """Return where the model came from, for `znn info`, and what its labels mean, for fine-tuning."""
    origin = {
        "configuration": training.configuration,
        "trainer": training.trainer_name,
        "folds": folds,
        "channels": list(dataset.channel_names.values()),
        "labels": dataset.labels,
    }
    regions = {"regions": [dataset.members[name] for name in dataset.regions]} if dataset.regions else {}
    return {"nnunet": origin | regions, "data": {"zero": "background", "ignore": dataset.labels.get("ignore")}}
