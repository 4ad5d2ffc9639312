"""The resolution that a network works at: how far its input is binned, and whether its U-Net begins with a stride."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...datasets.box import Triple, sizes_text, triple
from ...datasets.sections import is_sectioned
from ...datasets.thickness import Thickness, kept_variance, label_thickness
from ..base.choices import Choices
from ..errors import InputError
from ..networks.binning import binning_of
from ..networks.layers.base import ONES
from ..networks.loading import load_model
from ..networks.network import Network
from ..networks.presets import stem_of
from .data import TrainingData

SPAN, COARSE_SPAN = 4, 12
"""The thinnest class must span so many voxels after binning by 2, and after binning by more, which loses more."""
HALVED_SPAN = 2
"""For a stem at half resolution, it must span this many binned voxels. One layer still sees them all."""
MOST_BINNED = 8
LEAST_SIDE = np.array([32, 128, 128])
"""Binning leaves the labelled volumes at least this many voxels along z, y and x: in a plane, a field of view."""
LEAST_HALVED = 64
"""For a stem at half resolution, the labelled volumes must be this many binned voxels wide."""
KEPT_VARIANCE = 0.5
"""Binning must keep this share of the image's variance. Otherwise fine texture may be what tells classes apart."""


def choose_resolution(
    data: TrainingData, given: Network | None, choices: Choices, stroked: bool
) -> tuple[Triple, str | None]:
    """Return the z,y,x binning, and the stem of the preset `unet`. `given` is the user's network or the parent's.

    Only the default network is fitted to the data. Trained weights keep the resolution that they learnt at, and a
    network for `stroked` labels keeps a full stem.
    """
    config, measured = data.config, _Measured(data)
    is_unet = not given and str(config.net).lower() == "unet"
    if config.stem and not is_unet:
        raise InputError("--stem shapes the preset unet, and no other network. Leave it out.")
    trained = given or (load_model(config.weights).network if config.weights else None)
    is_free = is_unet and not (trained or config.widths) and (data.task.discrete or data.task.has_points)

    def binning() -> tuple[Triple, str]:
        if config.bin:
            return config.bin, f"{_bin_text(config.bin)}, as given"
        if is_free and not (config.patch or config.output_patch):
            return measured.binning()
        kept = binning_of(trained) if trained else ONES
        return kept, f"{_bin_text(kept)}, as the network has it" if kept != ONES else ""

    def stem() -> tuple[str, str]:
        if config.stem:
            return config.stem, f"{config.stem} resolution, as given"
        return measured.stem(factor) if is_free and not stroked else (stem_of(trained) if trained else "full", "")

    factor = triple(choices.settle("Binning", binning, ONES))
    return factor, choices.settle("Stem", stem, "full") if is_unet else None


def binned_spacing(spacing: tuple[float, ...], factor: Triple) -> tuple[float, ...]:
    """Return the sides of a binned voxel, as multiples of its finest."""
    sides = np.multiply(spacing, factor)
    return tuple((sides / sides.min()).tolist())


@dataclass
class _Measured:
    """The choices that follow from the labels and the image. Each comes with a sentence for the plan."""

    data: TrainingData

    @cached_property
    def thickness(self) -> Thickness:
        return label_thickness(self.data.training, self.data.task.has_classes)

    @cached_property
    def sides(self) -> np.ndarray:
        """The z,y,x size of a typical volume of labels."""
        return np.median([example.labels.volume.box.shape for example in self.data.training], axis=0)

    def binning(self) -> tuple[Triple, str]:
        """Double the binning, along the finest axes first, until something would be lost."""
        spacing, thickness, factor = np.array(self.data.spacing), self.thickness, ONES
        # A brush is no wider than what it paints. Borders between objects are no class, and are thinner than they.
        span = 1 if thickness.is_stroked else SPAN if self.data.task.has_classes else 2 * SPAN
        limit, side = "", 2
        while side <= MOST_BINNED and not limit:
            wanted = 2 ** np.floor(np.log2(np.maximum(1.2 * side / spacing, 1)))
            spans = span if thickness.is_stroked or side == 2 else COARSE_SPAN
            is_thick = (wanted == 1) | (wanted * spans <= thickness.voxels)
            fits = (wanted == 1) | (wanted * LEAST_SIDE <= self.sides)
            coarser = triple(np.where(is_thick & fits, wanted, factor))
            if not is_thick[1:].all():
                break
            if not fits[1:].all():
                limit = ", but the volumes are too small to bin further"
            elif (kept := kept_variance(self.data.training, coarser)) < KEPT_VARIANCE:
                limit = f", but binning by {side} would keep only {kept:.0%} of the image's variance"
            else:
                factor, side = coarser, 2 * side
        what = "the brush strokes are" if thickness.is_stroked else "the thinnest labelled structures are"
        return factor, f"{_bin_text(factor)}, as {what} about {min(thickness.voxels[1:]):.0f} voxels thick{limit}"

    def stem(self, factor: Triple) -> tuple[str, str]:
        """Choose half resolution unless the structures are too thin for it, or the volumes too small."""
        halved = slice(int(is_sectioned(self.data.spacing)), 3)
        spanned = np.divide(self.thickness.voxels, factor)[halved].min()
        if (width := (self.sides / factor)[1:].min()) < LEAST_HALVED:
            return "full", f"full resolution, as the volumes are only {width:.0f} voxels wide"
        stem = "half" if spanned >= HALVED_SPAN else "full"
        return stem, f"{stem} resolution, as the thinnest labels span {spanned:.2g} of the network's voxels"


def _bin_text(factor: Triple) -> str:
    return "none" if factor == ONES else sizes_text(factor)
