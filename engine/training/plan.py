"""The defaults: a network, patches and an optimiser that suit the data and the budget. No timing shapes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import log2, prod
from typing import Any

import numpy as np

from ...datasets.augment import Augmenter
from ...datasets.binning import binned_example
from ...datasets.box import Box, sizes_text, triple
from ...datasets.geometry import voxel_text
from ...datasets.labels import listed
from ...datasets.sampling import Sampler
from ...datasets.sections import SINGLE_PICTURES, is_sectioned
from ...datasets.symmetry import Symmetries
from ...datasets.targets import Targets
from ..base.choices import Choices
from ..base.progress import log
from ..errors import InputError
from ..networks.binning import binned, binning_of, unbinned
from ..networks.loading import load_model, load_network
from ..networks.model import Model
from ..networks.network import Network
from ..networks.presets import PRESETS
from ..tasks.common.task import Task, TaskData
from . import strokes
from .config import Config
from .data import THIN, TrainingData
from .meaning import refuse_misplaced
from .output_range import needed_units, with_units, without_units
from .parent_steps import with_steps_of
from .patch_size import choose_patch, require_room, window_of
from .resolution import binned_spacing, choose_resolution

CHOSEN = (
    "task", "normalize", "offsets", "bin", "stem", "widths", "patch", "batch", "augment", "loss", "optimizer", "rate",
    "weight_decay",
)  # fmt: skip
"""The settings that are chosen here unless they are given."""
DEFAULT_MINUTES = 10.0
STEPS_A_MINUTE = 1000
"""How a budget of steps compares to one of minutes."""
TIERS: tuple[tuple[float, tuple[int, ...], int], ...] = (
    (3, (16, 32, 64, 128), 65_000),
    (40, (16, 32, 64, 128), 100_000),
    (300, (32, 64, 128, 256), 420_000),
    (np.inf, (32, 64, 128, 256), 1_000_000),
)
"""Below so many minutes: the widths of the U-Net, and the input voxels in a step."""
SPECIMEN = 64**3
"""Volumes up to this size, if there are several, are taken for whole specimens in one pose."""


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that was chosen for a run: its settings, its untrained model and its source of patches."""

    config: Config  # With nothing left open.
    model: Model  # Before training.
    sampler: Sampler
    batch: int
    target_scale: float  # The spread of the targets in regression, and else 1.
    choices: dict[str, Any]  # What was measured and is no setting. The checkpoint keeps it, so a run resumes alike.
    baseline: Model | None  # The parent, if it can be scored on this run's labels.

    @property
    def target_unit(self) -> float:
        """What outputs and targets are divided by in the loss: 1, unless their squares would not fit in float32."""
        return 1.0 if 1e-12 < self.target_scale < 1e12 else 2.0 ** round(log2(self.target_scale))

    def facts(self, data: TrainingData, ranks: int) -> dict[str, str]:
        """Describe the plan for people, as a table of headings and sentences."""
        config, model, network = self.config, self.model, self.model.network
        meaning = f", label values {listed(list(model.classes))}" if model.classes else ""
        meaning += "".join(f" ({','.join(map(str, offset))})" for offset in model.offsets or ())
        size = f"voxels of {voxel_text(model.voxel_size)}" if model.voxel_size else "voxel size unknown"
        labelled = sum(example.index.weights.sum() for example in data.training)
        scored = [
            f"{example.labels.volume.name} on {example.image.name} ({box.shift(example.offset)})"
            for example, box in data.validation
        ]
        name = config.net if isinstance(config.net, str) else "given"
        parameters = sum(weight.size for weight in network.weights.values())
        volumes, batches = len(data.training), ranks * config.accumulate
        unit = "step" if batches == 1 else f"batch, and {batches} batches in each step"
        unit += f", on {ranks} MPI ranks" * (ranks > 1)
        coarse = " binned voxels" * (max(binning_of(network)) > 1)
        facts = {
            "Task": f"{model.task}{meaning}",
            "Data": f"{volumes} volume{'s' * (volumes > 1)}, {labelled:,.0f} labelled voxels, {size}",
            "Validation": "; ".join(scored[:3] + [f"and {len(scored) - 3} more"] * (len(scored) > 3)) or "none",
            "Network": f"{name}, {parameters:,} parameters, field of view {sizes_text(network.geometry.fov)}",
            "Patches": f"{self.batch} of {sizes_text(self.sampler.window.input)}{coarse} in each {unit}",
            **({"Intensities": data.contrast} if data.contrast else {}),
            **Choices(made=self.choices.get("measured", {})).reasons,
            "Augmentation": ", ".join(config.augment or ["none"]),
            "Descent": f"{config.optimizer} at a rate of {config.rate:g} on the {' + '.join(config.loss or ())} loss",
            "Budget": f"{config.steps:,} steps" if config.steps else f"{config.minutes:g} minutes",
        }
        if self.choices["distils"]:
            facts["Corrections"] = "where there is no label, the target is the parent's prediction"
        if names := [each.labels.volume.name for each in data.training[len(data.training) - data.replayed :]]:
            facts["Replay"] = f"most patches come from the parent's own labels, {', '.join(names[:3])}"
        if data.parent and not (self.baseline and data.validation):
            facts["Parent"] = "not scored, as " + ("there is no validation" if self.baseline else "its outputs differ")
        return facts


def plan_training(
    data: TrainingData,
    earlier: Mapping[str, Any] | None = None,
    held: int | None = None,
    share: float = 1,
    *,
    keep_range: bool = False,
) -> TrainingPlan:
    """Plan a run in which at most `held` bytes of the volumes stay in memory, with a `share` of the usual step.

    `earlier` are the `TrainingPlan.choices` of a run that resumes. A run of znn 0.3 has an empty table of them.
    With `keep_range`, a given network keeps its range of outputs even if the labels lie outside it.
    """
    config, task, start = data.config, data.task, data.parent.model if data.parent else None
    refuse_misplaced(config, task, is_new=earlier is None)
    minutes = config.steps / STEPS_A_MINUTE if config.steps else config.minutes or DEFAULT_MINUTES
    usual, voxels = next(tier[1:] for tier in TIERS if minutes < tier[0])
    preset = str(config.net).lower() if start is None and str(config.net).lower() in PRESETS else None
    given = None if preset else load_network(start or config.net, seed=config.seed)
    measured = Choices(None if earlier is None else earlier.get("measured", {}))
    seen = replace(data.for_task(given.output_channels if given else None, earlier == {}), choices=measured)
    targets = task.targets(seen)
    loss = config.loss or task.default_loss(targets)
    stroked = measured.settle("Strokes", lambda: strokes.are_strokes(data, given and unbinned(given)), False)
    factor, stem = choose_resolution(data, given, measured, stroked)
    examples = [binned_example(example, factor, task.discrete) for example in data.training]
    spacing = binned_spacing(data.spacing, factor)
    if stroked:
        usual, spacing = strokes.WIDTHS, (SINGLE_PICTURES, *spacing[1:])
        config = config.replace(patch=config.patch or strokes.PATCH, batch=config.batch or strokes.BATCH)
    widths = config.widths or {None: None, "full": usual, "half": (usual[0] // 2, *usual[1:])}[stem]
    voxels = int(voxels * share) * (2 if stem == "half" and not is_sectioned(data.spacing) else 1)
    network = _network(data, given and unbinned(given), {"widths": widths, "stem": stem}, spacing, targets, loss)
    patch = choose_patch(config, examples, network, start, voxels // 2)
    unbinned_patch = triple(np.multiply(patch, factor))

    moments, units, fixed = task.target_moments(data.training), None, bool(start and start.fixed_size)
    mean, scale = moments or (0.0, 1.0)
    if moments and not keep_range:  # So that the layers work on numbers near 1, whatever the unit.
        if preset or task.discrete:
            units = scale, mean
        elif earlier is not None:
            units = earlier.get("units")
        elif units := needed_units(
            Model(binned(network, factor), patch=unbinned_patch, fixed_size=fixed),
            bool(start), data.training, config, mean, scale,
        ):  # fmt: skip
            log.info("The targets lie outside the network's range of outputs, so it gets a new one.")
        network = with_units(network, *units) if units else network

    batch = config.batch or int(np.clip(round(voxels / prod(patch)), 2 if network.statistics else 1, 8))
    require_room(network, patch, batch, config.dtype)
    posed = len(data.training) > 2 and all(_is_specimen(each.image.box) for each in data.training)
    if earlier:
        symmetries = earlier["symmetries"] and Symmetries.restore(earlier["symmetries"])
    else:
        symmetries = task.symmetries(seen, targets) or _parents_symmetries(data)
    augment = _augmentations(task, seen, symmetries, posed, patch[0])
    augmenter = Augmenter(augment, spacing, 0.3 if posed or (symmetries and task.has_classes) else np.pi, symmetries)
    window = window_of(network, patch)
    sampler = Sampler(
        examples,
        targets.binned(factor),
        window,
        augmenter,
        config.seed,
        config.balance,
        config.mirror,
        held,
        data.replayed,
        roams=stroked and not symmetries and "flip" in augment,
    )
    model = Model(
        binned(network, factor),
        task.name,
        **task.channel_meaning(targets),
        normalize=data.rule,
        intensities=data.intensities,
        voxel_size=data.voxel_size,
        patch=unbinned_patch,
        fixed_size=fixed,
        details={"data": data.record.model_dump()},
        mirrors=symmetries.flips if symmetries else None,
    )
    baseline = _baseline(start, model, task)
    segmentation = start.segmentation if start and baseline else {}
    if not (baseline and start and start.task) and task.is_sectionwise(seen):
        segmentation = segmentation | {"overlap" if data.spacing[0] < SINGLE_PICTURES else "sections": True}
    chosen = {
        "task": task.name,
        "normalize": data.rule,
        "offsets": model.offsets,
        "bin": factor,
        "stem": stem,
        "widths": widths,
        "patch": None if config.output_patch else config.patch or patch,
        "batch": batch,
        "augment": augment,
        "loss": loss,
        **_optimiser(data, network),
        "minutes": None if config.steps else minutes,
    }
    choices = earlier or {
        "inherited": data.inherited,
        "units": units,
        "symmetries": symmetries and symmetries.describe(),
        "distils": distillation_weight(data) if baseline and earlier is None else 0,
        "measured": measured.made,
    }
    model = with_steps_of(data.parent.with_steps if data.parent else None, replace(model, segmentation=segmentation))
    return TrainingPlan(config.replace(**chosen), model, sampler, batch, scale, dict(choices), baseline)


def distillation_weight(data: TrainingData) -> float:
    """Return the weight of the parent's prediction where there is no label. It is 0 unless labels are corrections."""
    # With neither replay nor the full weight, labels of objects alone make all objects swell.
    return data.record.corrections * (0.3 if data.replayed else 1.0)


def _optimiser(data: TrainingData, network: Network) -> dict[str, Any]:
    """Choose the optimiser, its learning rate and its weight decay, unless they are given."""
    config, is_new = data.config, not (data.parent or data.config.weights)
    name = config.optimizer or ("muon" if is_new and network.statistics else "adamw")
    if name == "sgd":
        rate = 0.01
    elif not network.statistics or (data.parent and not data.replayed):
        rate = 5e-4  # Layers with no normalisation between them, and weights that no replay holds, need gentle steps.
    else:
        rate = 2e-3 if data.parent else 0.01 if name == "muon" and is_new else 4e-3
    decay = 0.05 * (name != "sgd") if config.weight_decay is None else config.weight_decay
    return {"optimizer": name, "rate": config.rate or rate, "weight_decay": decay}


def _is_specimen(box: Box) -> bool:
    """Tell whether a volume is small enough to be one whole specimen. A 2D picture is taken for a field of view."""
    return box.size <= SPECIMEN and box.shape[0] >= THIN


def _parents_symmetries(data: TrainingData) -> Symmetries | None:
    """Return the flips that the parent's classes allow, which a few corrections cannot show."""
    start = data.parent and data.parent.model
    if not (start and start.mirrors and start.classes == data.values) or data.config.all_symmetries:
        return None
    return Symmetries.of_flips(start.mirrors, start.network.output_channels)


def _network(
    data: TrainingData,
    given: Network | None,
    shape: dict[str, Any],
    spacing: tuple[float, ...],
    targets: Targets,
    loss: tuple[str, ...],
) -> Network:
    """Build the preset or adapt the `given` network, with the channels and the head that the targets need.

    `shape` holds a preset's options, and `spacing` the sides of a binned voxel.
    """
    config, before, function = data.config, data.parent and data.parent.task, data.task.head(targets, loss)
    options = {name: value for name, value in shape.items() if value}
    if is_sectioned(data.spacing):  # Binning makes serial sections no more alike, so it earns no kernels along z.
        spacing = (max(spacing[0], data.spacing[0]), *spacing[1:])
    if "stem" in options and is_sectioned(spacing):
        options["cubic_from"] = _cubic_from(data.task, spacing, len(options["widths"]))
    elif options.get("stem") == "half":  # It is quickest if it halves z too.
        spacing = (min(spacing[0], *spacing[1:]), *spacing[1:])
    if given and before and before is not data.task and not before.is_probability:
        given = without_units(given)
    elif given and all(name.startswith("square") for name in loss):  # These take a user's network as it is.
        function = given.function
    channels = data.training[0].image.shape[0]
    network = load_network(given or config.net, channels, targets.channels, function, spacing, config.seed, **options)
    return _with_weights_of(network, config.weights) if config.weights else network


def _cubic_from(task: Task, spacing: tuple[float, ...], levels: int) -> int | None:
    """Choose the first level with kernels along z, in serial sections. Objects need those, and classes gain little."""
    if task.has_ids and spacing[0] < SINGLE_PICTURES:
        return min(1, levels - 1)
    return levels if spacing[0] >= 2 ** (levels - 1) else None


def _augmentations(
    task: Task, data: TaskData, symmetries: Symmetries | None, posed: bool, depth: int
) -> tuple[str, ...]:
    """Choose the augmentations for patches of `depth` sections. `posed` says that all volumes lie the same way."""
    asked = data.settings["augment"]
    if asked is None:
        unsuited = ("transpose", "fading", "empty") if posed else ()
        return tuple(name for name in task.augmentations(data, symmetries, depth) if name not in unsuited)
    if symmetries and symmetries.is_directional and "rotate" in asked and not task.has_classes:
        raise InputError(
            "The targets have a direction, and can follow flips and transpositions but no other rotation. "
            "Leave 'rotate' out of --augment."
        )
    if "empty" in asked and not task.discrete:
        raise InputError("Real-valued targets have no background to paste. Leave 'empty' out of --augment.")
    if depth == 1 and (idle := [name for name in ("misalign", "missing") if name in asked]):
        log.warning(f"A patch of one section has no use for the augmentation {' or '.join(idle)}.")
    return asked


def _baseline(start: Model | None, model: Model, task: Task) -> Model | None:
    """Return the parent as a model of this run's task, if its channels mean what the new model's do."""
    if not start or start.task not in (None, model.task) or start.offsets not in (None, model.offsets):
        return None
    if start.network.output_channels != model.network.output_channels:
        return None
    return replace(model, network=model.network if task.is_probability else start.network)


def _with_weights_of(network: Network, path: str) -> Network:
    """Start the network's layers from those of the same names in the model at `path`."""
    arrays = {name: array for name, array in load_model(path).network.arrays.items() if name in network.arrays}
    if not arrays:
        raise InputError(f"{path} shares no layer's name with the network. To fine-tune it as it is, use --net.")
    if fresh := sorted(network.weights.keys() - arrays.keys()):
        log.info("%s lacks these weights, so they start at random: %s.", path, listed(fresh))
    return network.with_arrays(arrays)
