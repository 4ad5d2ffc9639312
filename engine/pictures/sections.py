"""An image, its truth and its prediction side by side, as training shows them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ...datasets.box import Box, triple
from ...datasets.labels import Labels
from ...datasets.volume import open_volume
from .canvas import Canvas, CutVoxels
from .colours import Meaning, Style, image_colours, label_colours, object_colours
from .cuts import Placed, orthogonal_cuts
from .figure import figure

SIDE = 320  # Pixels along the longer side of each volume's planes.
WINDOW = 512  # The most voxels shown along an axis.
_EM = 12  # The height of letters in pixels.


@dataclass(frozen=True)
class View:
    """Volumes to show side by side. Each is z,y,x or c,z,y,x, and smaller ones lie at the centre of the image.

    `truth` is either z,y,x labels (ids, or values from `classes`) or a c,z,y,x target with the prediction's channels.
    `mask` is 0 where the truth is unknown.
    """

    caption: str
    image: np.ndarray
    truth: np.ndarray
    prediction: np.ndarray | None
    style: Style
    mask: np.ndarray | None = None
    classes: Sequence[int] | None = None
    voxel_size: Sequence[float] | None = None
    offsets: Sequence[Sequence[int]] | None = None


def draw_view(view: View, has_caption: bool = False) -> Image.Image:
    """Draw three orthogonal planes of each volume of a view, through the middle of its labels."""
    frame = np.array(view.image.shape[-3:])
    known = (
        np.ones(view.truth.shape[-3:], bool)
        if view.mask is None
        else np.any(view.mask.reshape(-1, *view.mask.shape[-3:]), axis=0)
    )

    def placed(voxels: np.ndarray, mask: np.ndarray | None = None) -> Placed:
        labels = Labels(open_volume(voxels), None if mask is None else open_volume(mask))
        return Placed(labels, triple((frame - voxels.shape[-3:]) // 2))

    truth = placed(view.truth, known)
    centre = np.add([_middle(known, axis) for axis in range(3)], truth.start)
    extent = np.minimum(frame, WINDOW)
    window = Box.of(extent, np.clip(centre - extent // 2, 0, frame - extent))
    cuts = orthogonal_cuts(window, centre.tolist(), np.array(view.voxel_size or (1, 1, 1), float), SIDE)

    image, true = CutVoxels.read(placed(view.image), cuts), CutVoxels.read(truth, cuts)
    canvas = Canvas(cuts, image, image_colours(image.sample, None, is_rgb=False, is_grey=True), _EM)
    found = None if view.prediction is None else CutVoxels.read(placed(view.prediction), cuts)
    is_target = view.truth.ndim == 4  # If so, it shares the prediction's scale, so that a bias shows.
    sample = (true if is_target or not found else found).sample
    classes = sorted(view.classes) if view.classes and len(sample) == 1 else view.classes  # It is the higher's.
    styled = view.style.colouring(Meaning(sample, classes, view.offsets))
    labelled = styled if is_target else label_colours(view.classes) if view.classes else object_colours()
    columns = [canvas.bare("Image"), canvas.overlaid("Truth" if found else "Target", true, labelled)]
    columns += [canvas.overlaid("Prediction", found, styled, "not predicted")] if found else []
    return figure(columns, cuts, view.voxel_size[2] if view.voxel_size else None, _EM, view.caption * has_caption)


def _middle(known: np.ndarray, axis: int) -> int:
    """Return the central one of the planes that hold the most labels."""
    counts = known.sum(axis=tuple(other for other in range(3) if other != axis))
    fullest = np.flatnonzero(counts == counts.max())
    return int(fullest[len(fullest) // 2])
