"""Fine-tuning a model that carries steps, as nnU-Net's do.

Its network has only ever seen images after those steps. So the images go through them, the labels follow onto the same
grid, and training proceeds as for a model with no steps. The new model then gets the steps back.
"""

from dataclasses import replace

import numpy as np
from pydantic import TypeAdapter, ValidationError

from ...datasets.box import Box, Triple
from ...datasets.geometry import MILLIMETRE, Geometry
from ...datasets.labels import Labels
from ...datasets.volume import Volume, open_volume
from ..base.options import Chosen
from ..base.progress import log
from ..errors import InputError
from ..inference.api import predict
from ..inference.matching import check_volume, final_labels, output_function
from ..inference.options import PredictOptions
from ..inference.steps.pipeline import Pipeline
from ..inference.steps.resizing import Interpolated
from ..inference.steps.scan import Scan
from ..inference.steps.stages import Turned
from ..networks.heads import with_function
from ..networks.layers import Conv
from ..networks.model import Model
from ..networks.network import Network
from ..networks.steps import Resample, ResampleBack
from .config import Config

_SECTION = 8  # For a 2D network, sections count as this many times as thick as a voxel is wide.


def without_steps(model: Model) -> Model:
    """Return the model that takes images which have been through the steps already. Of several folds it has one."""
    return replace(model, normalize="none", intensities=None, before=(), after=(), window=None, folds=(), previous=None)


def as_parent(model: Model) -> Model:
    """Return a model with steps as the parent of a run: without them, and ending in its output function."""
    if model.folds:
        log.info(f"Of {len(model.folds) + 1} folds, the first is fine-tuned. For another, give its folder as --net.")
    labels = final_labels(model)
    if labels and labels.regions and (classes := _regions_as_classes(model)):
        return without_steps(classes)
    return replace(without_steps(model), network=with_function(model.network, output_function(model)))


def with_steps_of(source: Model | None, model: Model) -> Model:
    """Return a model that was trained behind the steps of `source`, if there is one, with those steps."""
    if not source:
        return model
    return replace(
        model,
        normalize=source.normalize,
        intensities=source.intensities,
        before=source.before,
        after=tuple(replace(step, float16=False) for step in source.after if isinstance(step, ResampleBack)),
        previous=source.previous,
    )


def through_steps(
    source: Model, image: Volume, labels: Labels, offset: Triple, config: Config, discrete: bool
) -> tuple[Volume, Labels]:
    """Return an image as the network of `source` sees it, and its labels on the same grid. Both are lazy."""
    options = Chosen(PredictOptions, {"dtype": config.dtype, "voxel_size": config.voxel_size})
    check_volume(source, image, options)
    pipeline = Pipeline(source, image, options, threads=1)
    if source.previous:
        earlier = predict(source.previous, image, threads=config.threads, voxel_size=config.voxel_size)
        pipeline.previous = open_volume(earlier.reshape(1, *image.box.shape), "czyx")
    scan = pipeline.scan()
    geometry = _geometry(source) or scan.image.geometry

    def regridded(volume: Volume, is_exact: bool) -> Volume:
        return replace(_on_grid(volume, scan, is_exact), geometry=geometry)

    values, mask = _covering(labels, offset, image.box)
    on_grid = Labels(regridded(values, discrete), mask and regridded(mask, True), labels.ignored)
    return replace(scan.image, geometry=geometry, unmasked=None), on_grid


def _covering(labels: Labels, offset: Triple, whole: Box) -> tuple[Volume, Volume | None]:
    """Return the labels' values and mask with the `whole` image's shape. What they did not cover is masked."""
    if labels.volume.box.shift(offset) == whole:
        return labels.volume, labels.mask
    placed = labels.volume.box.shift(offset)
    values = replace(
        labels.volume,
        shape=(labels.volume.shape[0], *whole.shape),
        fetch=lambda box: _padded(labels, box.relative_to(placed))[0],
    )
    known = replace(values, shape=(1, *whole.shape), dtype=np.dtype(bool))
    return values, replace(known, fetch=lambda box: _padded(labels, box.relative_to(placed))[1][None])


def _padded(labels: Labels, box: Box) -> tuple[np.ndarray, np.ndarray]:
    """Do what `Labels.read_padded` does, also for a box that lies wholly outside the labels."""
    if box.intersect(labels.volume.box).size:
        return labels.read_padded(box)
    return np.zeros((labels.volume.shape[0], *box.shape), labels.volume.dtype), np.zeros(box.shape, bool)


def _on_grid(volume: Volume, scan: Scan, is_exact: bool) -> Volume:
    """Turn, crop and resample a volume as the scan's image was. If `is_exact`, a voxel takes the nearest value."""
    for stage in reversed(scan.undoing):
        volume = stage.inverse().of(volume) if isinstance(stage, Turned) else volume.crop(stage.place)
    if not scan.grids:
        return volume
    return Interpolated(ResampleBack(order=0 if is_exact else 1), *scan.grids).of(volume)


def _resampling(model: Model) -> Resample | None:
    return next((step for step in model.before if isinstance(step, Resample)), None)


def _geometry(model: Model) -> Geometry | None:
    """Return the geometry of all that a model has resampled, if it resamples."""
    if not (step := _resampling(model)):
        return None
    thick = _SECTION * max((side for side in step.spacing if side), default=1)
    unit = MILLIMETRE if step.spacing_from in ("mm", "header") else 1
    return Geometry.of([(side or thick) * unit for side in step.spacing])


def _regions_as_classes(model: Model) -> Model | None:
    """Turn a head of overlapping regions into one of classes, if the model records which values each region has.

    A class's logit is the sum of those of the regions that hold it. Its softmax is then the probability that the
    regions' sigmoids give to lying in just those regions, among the combinations that are a class.
    """
    network, head = model.network, model.network.layers[-1]
    try:
        regions = TypeAdapter(list[set[int]]).validate_python(model.details["nnunet"]["regions"])
    except (ValidationError, LookupError, TypeError):
        return None
    if not (isinstance(head, Conv) and head.bias and len(regions) == head.channels):
        raise InputError("The model's record of its regions is damaged. Give another model.")
    classes = tuple(sorted({0}.union(*regions)))
    holds = np.array([[value in region for value in classes] for region in regions], np.float32)
    names = f"{head.name}.weight", f"{head.name}.bias"
    arrays = {name: np.einsum("nrzyx,rc->nczyx", network.arrays[name], holds) for name in names}
    layers = [*network.layers[:-1], replace(head, channels=len(classes))]
    network = with_function(Network(network.inputs, layers, arrays=network.arrays | arrays), "softmax")
    unchanged = tuple(range(1, len(classes) + 1))
    mirrors = model.mirrors and tuple(turn and unchanged for turn in model.mirrors)
    return replace(model, network=network, task="classes", classes=classes, mirrors=mirrors)
