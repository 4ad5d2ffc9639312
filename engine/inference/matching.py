"""Whether a model suits the options and a volume, and what has to change so that it does."""

from dataclasses import replace

from ...datasets.box import Triple, sizes_text, triple
from ...datasets.geometry import voxel_text
from ...datasets.intensity import RULES, STANDARDISING, check_rule
from ...datasets.volume import Volume
from ..base.options import Chosen
from ..base.progress import log
from ..errors import InputError
from ..networks.heads import with_probabilities
from ..networks.model import Model
from ..networks.sliding import densified
from ..networks.steps import ArithmeticStep, Resample, Sigmoid, Softmax, ToLabels
from ..tasks import check_task
from .cases import takes_cases

_TOLERANCE = 0.1  # Of the voxel size.


def is_blended(model: Model) -> bool:
    """Tell whether a model's result depends on the patch that it sees, so that it cannot be tiled exactly."""
    return model.network.patch_statistics or model.fixed_size or model.window is not None


def final_labels(model: Model) -> ToLabels | None:
    """Return the step by which a model ends in labels, if it does."""
    return model.after[-1] if model.after and isinstance(model.after[-1], ToLabels) else None


def output_function(model: Model) -> str | None:
    """Return the "sigmoid" or "softmax" from which all of a model's values come last, if they are probabilities."""
    last = next((step for step in reversed(model.after) if isinstance(step, ArithmeticStep)), None)
    return model.network.ending if last is None else last.type if last in (Sigmoid(), Softmax()) else None


def prepared(model: Model, options: Chosen) -> Model:
    """Return the model as it will run: dense, with its normalisation, its output function and any patch size."""
    model.check_steps()
    if model.task:
        check_task(model.task)
    if options.normalize is not None:
        check_rule(options.normalize)
        if any(isinstance(step, ArithmeticStep) for step in model.before):
            raise InputError("The model normalises by its own steps, which `znn info` shows. Leave out --normalize.")
    if options.overlap is not None and not 0 <= options.overlap <= 0.9:
        raise InputError(f"--overlap is a share of the patch, from 0 to 0.9, not {options.overlap}.")
    network = model.network if model.fixed_size or model.window else densified(model.network)
    labels = final_labels(model)
    is_argmax = labels and len(labels.values) == network.output_channels and not labels.regions
    has_own_output = model.folds or (model.after[:-1] if is_argmax else model.after)  # No function changes a winner.
    if options.output_function not in (None, output_function(model)) and has_own_output:
        raise InputError(
            "The model's own steps, which `znn info` shows, decide its output. Leave out --output-function."
        )
    if options.output_function and not has_own_output:
        network = with_probabilities(network, options.output_function)
    if options.normalize == "none" and model.normalize in STANDARDISING:  # The volume must be standardised already.
        channels = model.image_channels
        model = replace(model, intensities={"mean": [0.0] * channels, "std": [1.0] * channels})
    model = replace(model, network=network, normalize=options.normalize or model.normalize)
    if model.normalize is None and not model.before:
        raise InputError(
            "The model does not say how its images were normalised, and a wrong guess would go unnoticed. "
            f"Give the rule that it was trained with: --normalize {'|'.join(RULES[2:])}|MEAN,STD."
        )
    if options.uint8 and not output_function(model):
        raise InputError("--uint8 is for probabilities, and this network gives plain values. See --output-function.")
    is_image = model.task == "values" or not (model.task or output_function(model) or final_labels(model))
    if options.keep_type and (options.uint8 or options.labels or not is_image):
        raise InputError("--keep-type is for restored images. For probabilities there is --uint8, or --labels.")
    if not network.geometry.dense:
        _check_other_resolution(model, options)
    if len(network.outputs) > 1:
        parts = ", ".join(f"{name} ({network.widths[name]})" for name in network.outputs)
        log.info(f"The network's outputs follow one another along the channels: {parts}.")
    if window := model.window:
        overlap = window.overlap if options.overlap is None else options.overlap
        axes = () if options.flips is False else window.mirror_axes
        model = replace(model, window=replace(window, overlap=overlap, mirror_axes=axes))
    if is_blended(model):
        return replace(model, patch=_patch(model, options))
    if options.patch or options.overlap is not None:
        raise InputError(
            "--patch and --overlap are for networks that must be blended. This one is tiled exactly, so leave them "
            "out. To set how much is computed at a time, use --tile or --memory."
        )
    return model


def with_labels(model: Model, options: Chosen) -> Model:
    """Return the model so that it ends in labels, or does not, as the options ask. By default it stays as it is."""
    if options.labels and options.uint8:
        raise InputError(
            "--labels are stored in the smallest integer type, and --uint8 is for probabilities. Give one."
        )
    if final_labels(model):
        return replace(model, after=model.after[:-1]) if options.labels is False or options.uint8 else model
    if not options.labels:
        return model
    network, channels = model.network, model.network.output_channels
    if model.task not in (None, "classes"):
        raise InputError(
            f"--labels needs a model of classes, and this one gives {model.task}. For objects, run `znn segment` on "
            "its prediction."
        )
    if network.ending == "softmax" and len(network.outputs) > 1:
        raise InputError("--labels needs one set of classes, and each of the network's outputs has its own softmax.")
    if not model.classes and 1 < len(network.outputs) < channels:
        raise InputError("--labels needs one set of classes, and the network has several outputs. Give --outputs.")
    if channels > 1 and not model.classes and output_function(model) == "sigmoid":
        log.warning(
            "Each channel has a sigmoid of its own, so perhaps none is the background. --labels gives every voxel the "
            "number of its likeliest channel, even where all are unlikely."
        )
    if channels == 1 and not output_function(model):
        raise InputError(
            "--labels cannot tell where the network's one channel means foreground. If it is a logit, give "
            "--output-function sigmoid."
        )
    values = tuple(model.classes or range(max(channels, 2)))
    model = replace(model, after=(*model.after, ToLabels(values=(0, *values) if len(values) == 1 else values)))
    model.check_steps()
    return model


def check_volume(model: Model, volume: Volume, options: Chosen) -> None:
    """Refuse a volume whose channels or voxel size do not suit a model."""
    if volume.shape[0] != model.image_channels:
        raise InputError(
            f"The model takes {model.image_channels} channel(s), but {volume.name} has {volume.shape[0]} "
            f"(its axes were read as {volume.axes}). {_channel_remedy(model, volume)}"
        )
    if not model.before:
        network_grid(model, volume, options)


def _channel_remedy(model: Model, volume: Volume) -> str:
    if volume.shape[0] > model.image_channels:
        return "Select some with --channels, or name the axes with --axes."
    if "t" in volume.axes and "c" not in volume.axes:
        return f"If its frames are the channels, give --axes {volume.axes.replace('t', 'c')}."
    if takes_cases(model):
        return "If each is a file, name them CASE_0000, CASE_0001 and so on, and give the first. Else give --axes."
    return "If one of those axes holds the channels, say which with --axes."


def network_grid(model: Model, volume: Volume, options: Chosen) -> Triple:
    """Return the z,y,x shape at which the network sees what its steps give: the same, unless `--resample` acts."""
    if any(isinstance(step, Resample) for step in model.before):
        return volume.box.shape
    if not (model.voxel_size and volume.voxel_size):
        if options.resample:
            lacking = f"{volume.name} has none. Give it with --voxel-size" if model.voxel_size else "the model has none"
            raise InputError(f"--resample needs two voxel sizes, but {lacking}.")
        return volume.box.shape
    ratios = [own / trained for own, trained in zip(volume.voxel_size, model.voxel_size, strict=True)]
    differs = max(abs(ratio - 1) for ratio in ratios) > _TOLERANCE + 1e-6
    own, trained = map(voxel_text, (volume.voxel_size, model.voxel_size))
    sizes = f"{volume.name} has voxels of {own}, and the model's are {trained}"
    if not options.resample:
        if differs:
            raise InputError(f"{sizes}. Use --resample to match them, or --voxel-size if the file is wrong.")
        return volume.box.shape
    if not all(1 / 20 <= ratio <= 20 for ratio in ratios):
        raise InputError(f"{sizes}: over 20 times apart, too far to resample. If a unit is wrong, give --voxel-size.")
    return triple(max(round(side * ratio), 1) for side, ratio in zip(volume.box.shape, ratios, strict=True))


def _check_other_resolution(model: Model, options: Chosen) -> None:
    geometry = model.network.geometry
    if 1 in geometry.output_shape(geometry.input_shape((2, 2, 2))):
        raise InputError("The network gives one value for a whole patch, so it cannot predict the voxels of a volume.")
    step = f"The network gives one output for every {sizes_text([float(scale) for scale in geometry.scale])} voxels"
    changes_grid = options.resample or not all(isinstance(step, ArithmeticStep) for step in model.before)
    if is_blended(model) or model.network.recurrent or options.flips or changes_grid:
        raise InputError(
            f"{step}. Such a network cannot be blended, swept, flipped or resampled. "
            "End it with a layer that resizes to the input's resolution."
        )
    log.warning(f"{step}. The prediction has that resolution, and a voxel size to match.")


def _patch(model: Model, options: Chosen) -> tuple[int, ...]:
    wanted = options.patch or model.patch
    if wanted is None:
        raise InputError(
            "The network takes statistics over each patch, so its result depends on the patch size, which the model "
            "does not record. Give the size that it was trained at: --patch Z,Y,X."
        )
    if model.fixed_size and tuple(wanted) != model.patch:
        raise InputError(f"The network runs only at its exported size, {model.patch}. Leave out --patch.")
    geometry = model.network.geometry
    if wanted[0] > 1 and geometry.fov[0] == 1 and (model.patch is None or model.patch[0] == 1):
        raise InputError(f"A 2D network takes its statistics from one section. Give --patch 1,{wanted[1]},{wanted[2]}.")
    patch = model.patch if tuple(wanted) == model.patch else geometry.legal(wanted, "nearest")
    if patch != tuple(wanted):
        log.warning(f"The network cannot take a patch of {sizes_text(wanted)}. Using the nearest size that it can.")
    if model.window:
        return patch
    cause = "runs at one size only" if model.fixed_size else "takes statistics over each patch"
    log.info(
        f"The network {cause}, so it cannot be tiled exactly. Blending patches of {sizes_text(patch)} on a fixed grid."
    )
    return patch
