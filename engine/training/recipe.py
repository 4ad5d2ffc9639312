"""The defaults: a network, patches and an optimiser that suit the data and the budget. No timing shapes them."""

from dataclasses import dataclass
from math import ceil, prod
from typing import Any

import numpy as np

from ...datasets.augment import Augmenter, is_sectioned
from ...datasets.box import Box, sizes_text, triple
from ...datasets.labels import listed
from ...datasets.sampling import Sampler
from ...datasets.targets import Affinities, Classes, Targets
from ..analysis.edges import NEAREST
from ..errors import InputError
from ..networks.layers import Activation
from ..networks.loading import load_model, load_network
from ..networks.model import Model
from ..networks.network import Network
from ..networks.presets import PRESETS
from ..progress import log
from .config import Config
from .losses import ON_LOGITS
from .material import FLAT, Material
from .patch_size import choose_patch, require_room, window_of

CHOSEN = ("task", "normalize", "offsets", "widths", "patch", "batch", "augment", "loss", "rate", "weight_decay")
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
LONG_RANGE = 4
SPECIMEN = 64**3
"""Volumes up to this size, if there are several, are taken for whole specimens in one pose."""


@dataclass(frozen=True)
class Recipe:
    config: Config  # With nothing left open.
    model: Model  # Before training.
    sampler: Sampler
    batch: int
    target_scale: float  # The spread of the targets in regression, and else 1.

    def facts(self, material: Material, ranks: int) -> dict[str, str]:
        """The plan, for people."""
        config, model, network = self.config, self.model, self.model.network
        meaning = f", label values {listed(list(model.classes))}" if model.classes else ""
        meaning += "".join(f" ({','.join(map(str, offset))})" for offset in model.offsets or ())
        size = f"voxels of {_lengths(model.voxel_size)}" if model.voxel_size else "voxel size unknown"
        labelled = sum(example.survey.weights.sum() for example in material.training)
        scored = [f"{example.labels.volume.name} ({box})" for example, box in material.validation]
        name = config.net if isinstance(config.net, str) else "given"
        parameters = sum(weight.size for weight in network.weights.values())
        volumes, batches = len(material.training), ranks * config.accumulate
        unit = "step" if batches == 1 else f"batch, and {batches} batches in each step"
        unit += f", on {ranks} MPI ranks" * (ranks > 1)
        return {
            "Task": f"{model.task}{meaning}",
            "Data": f"{volumes} volume{'s' * (volumes > 1)}, {labelled:,.0f} labelled voxels, {size}",
            "Validation": "; ".join(scored[:3] + [f"and {len(scored) - 3} more"] * (len(scored) > 3)) or "none",
            "Network": f"{name}, {parameters:,} parameters, field of view {sizes_text(network.geometry.fov)}",
            "Patches": f"{self.batch} of {sizes_text(self.sampler.window.input)} in each {unit}",
            "Augmentation": ", ".join(config.augment or ["none"]),
            "Descent": f"{config.optimizer} at a rate of {config.rate:g} on the {' + '.join(config.loss or ())} loss",
            "Budget": f"{config.steps:,} steps" if config.steps else f"{config.minutes:g} minutes",
        }


def _lengths(nanometres: tuple[float, ...]) -> str:
    scale, unit = (1e6, "mm") if min(nanometres) >= 1e5 else (1, "nm")
    return f"{sizes_text(np.divide(nanometres, scale))} {unit}"


def devise(
    config: Config, material: Material, start: Model | None, held: int | None = None, share: float = 1
) -> Recipe:
    """At most `held` bytes of the volumes stay in memory, and a step has this `share` of the usual voxels."""
    _refuse_misplaced(config, material.task)
    minutes = config.steps / STEPS_A_MINUTE if config.steps else config.minutes or DEFAULT_MINUTES
    usual, voxels = next(tier[1:] for tier in TIERS if minutes < tier[0])
    voxels = int(voxels * share)
    is_preset = start is None and str(config.net).lower() in PRESETS
    is_unet = is_preset and str(config.net).lower() == "unet"
    widths = config.widths or (usual if is_unet else None)
    given = None if is_preset else load_network(start or config.net, seed=config.seed)
    targets = _targets(config, material, start, given)
    loss = config.loss or _loss(material, targets)
    options: dict[str, Any] = {"widths": widths} if widths else {}
    if is_unet and is_sectioned(material.spacing) and widths:
        options["cubic_from"] = _cubic_from(material, len(widths))
    network = load_network(
        given or config.net,
        material.training[0].image.shape[0],
        targets.channels,
        _function(loss, targets, given),
        material.spacing,
        config.seed,
        **options,
    )
    if config.weights:
        network = _seeded(network, config.weights)
    mean, scale = _moments(material) if material.task == "values" else (0.0, 1.0)
    if is_preset and material.task == "values":  # So that the layers work on numbers near 1, whatever the unit.
        last = Activation(name="units", inputs=network.outputs, function="linear", args=(scale, mean))
        network = Network(network.inputs, [*network.layers, last], (), network.arrays)

    patch = choose_patch(config, material, network, start, voxels // 2)
    batch = config.batch or int(np.clip(round(voxels / prod(patch)), 2 if network.statistics else 1, 8))
    require_room(network, patch, batch, config.dtype)
    posed = len(material.training) > 2 and all(each.image.box.size <= SPECIMEN for each in material.training)
    augment = _augmentations(material, posed, patch[0]) if config.augment is None else config.augment
    augmenter = Augmenter(augment, material.spacing, 0.3 if posed else np.pi)
    window = window_of(network, patch)
    sampler = Sampler(material.training, targets, window, augmenter, config.seed, config.balance, config.mirror, held)
    # Trained weights, and layers with no normalisation between them, need gentler steps.
    rate = 0.01 if config.optimizer == "sgd" else 4e-3 if network.statistics and not start else 5e-4
    offsets = targets.offsets if isinstance(targets, Affinities) else None
    chosen = {
        "task": material.task,
        "normalize": material.rule,
        "offsets": offsets,
        "widths": widths,
        "patch": None if config.output_patch else config.patch or patch,
        "batch": batch,
        "augment": augment,
        "loss": loss,
        "rate": config.rate or rate,
        "weight_decay": 0.05 * (config.optimizer == "adamw") if config.weight_decay is None else config.weight_decay,
        "minutes": None if config.steps else minutes,
    }
    model = Model(
        network,
        material.task,
        classes=(targets.values or ((1, 0) if targets.channels == 2 else (0, 1)))
        if isinstance(targets, Classes)
        else None,
        offsets=offsets,
        normalize=material.rule,
        intensities=material.intensities,
        voxel_size=material.voxel_size,
        patch=patch,
        fixed_size=bool(start and start.fixed_size),
    )
    return Recipe(config.model_copy(update=chosen), model, sampler, batch, scale)


def _refuse_misplaced(config: Config, task: str) -> None:
    for key, owner in {"offsets": "affinities", "malis": "affinities", "boundary": "classes"}.items():
        if getattr(config, key) and task != owner:
            raise InputError(f"The setting '{key}' is for --task {owner}, but the task is {task}. Leave it out.")
    for loss in config.loss or ():
        if (task == "values" and not loss.startswith("square")) or (task == "affinities" and loss == "softmax"):
            raise InputError(f"The {loss} loss does not suit --task {task}. Leave --loss out, or use square.")
    if set(ON_LOGITS) <= set(config.loss or ()):
        raise InputError("A network ends in either a sigmoid or a softmax. Choose the binomial or the softmax loss.")


def _targets(config: Config, material: Material, start: Model | None, given: Network | None) -> Targets:
    if material.task == "values":
        return Targets(material.training[0].labels.volume.shape[0])
    if material.task == "classes":
        values = () if config.boundary else material.values
        paired = given.output_channels == 2 if given else config.boundary
        channels = len(values) if len(values) > 2 else 2 if paired or "softmax" in (config.loss or ()) else 1
        return Classes(channels, values)
    offsets = (
        config.offsets or (start and start.offsets) or ("short" if given and given.output_channels == 3 else "long")
    )
    if isinstance(offsets, str):
        reach = np.diag([-max(round(LONG_RANGE / side), 1) for side in material.spacing])
        offsets = NEAREST + tuple(triple(row) for row in reach if offsets == "long" and row.min() < -1)
    if (0, 0, 0) in offsets or len(set(offsets)) < len(offsets) or np.abs(offsets).max() > 256:
        raise InputError(
            "Each of the offsets must differ from the others and from 0,0,0, and reach at most 256 voxels."
        )
    return Affinities(len(offsets), tuple(map(triple, offsets)))


def _cubic_from(material: Material, levels: int) -> int | None:
    """The first level with kernels along z, in serial sections. Affinities need those; classes gain little."""
    if material.task == "affinities" and material.spacing[0] < FLAT:
        return min(1, levels - 1)
    return levels if material.spacing[0] >= 2 ** (levels - 1) else None


def _loss(material: Material, targets: Targets) -> tuple[Any, ...]:
    if not isinstance(targets, Classes):
        return ("square" if material.task == "values" else "binomial",)
    entropy = "softmax" if targets.channels > 1 else "binomial"
    return (entropy, "dice") if len(targets.values) > 2 else (entropy,)


def _function(loss: tuple[str, ...], targets: Targets, given: Network | None) -> str | None:
    """What the network is to end in. The square losses take a user's network as it is."""
    if given and all(name.startswith("square") for name in loss):
        return given.function
    if type(targets) is Targets:
        return None
    return "softmax" if isinstance(targets, Classes) and targets.channels > 1 and "binomial" not in loss else "sigmoid"


def _seeded(network: Network, path: str) -> Network:
    arrays = {name: array for name, array in load_model(path).network.arrays.items() if name in network.arrays}
    if not arrays:
        raise InputError(f"{path} shares no layer's name with the network. To fine-tune it as it is, use --net.")
    if fresh := sorted(network.weights.keys() - arrays.keys()):
        log.info("%s lacks these weights, so they start at random: %s.", path, listed(fresh))
    return network.with_arrays(arrays)


def _moments(material: Material) -> tuple[float, float]:
    """The mean and deviation of the known targets, round a few anchors of each example."""
    seen = []
    for example in material.training:
        for anchor in example.survey.positions[:: ceil(len(example.survey.positions) / 32)]:
            values, known = example.labels.read(
                Box.of((1, 1, 1), anchor).grow((2, 16, 16)).intersect(example.labels.volume.box)
            )
            seen.append(values[:, known])
    sample = np.concatenate(seen, None, dtype=float)
    return float(sample.mean()), float(sample.std()) or 1.0


def _augmentations(material: Material, posed: bool, depth: int) -> tuple[Any, ...]:
    exact = ("flip",) if posed else ("flip", "transpose")
    if material.task == "values":  # The target may be in the image's own units, so the look must stay.
        return exact
    sections = ("misalign", "missing") if is_sectioned(material.spacing) and depth > 1 else ()
    return (*exact, "rotate", "scale", "elastic", "intensity", "gamma", "noise", "blur", *sections)
