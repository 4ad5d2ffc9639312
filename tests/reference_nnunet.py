"""nnU-Net's way to predict, on whole arrays with NumPy and SciPy. `network` is any function of one c,z,y,x patch."""

from itertools import combinations, product
from math import ceil

import numpy as np
from scipy import ndimage


def zoomed(array, shape, order):
    factors = np.divide(shape, array.shape)
    return ndimage.zoom(array, factors, order=order, mode="nearest", grid_mode=True).clip(array.min(), array.max())


def winners(labels, shape, order):
    values, nearest = np.unique(labels), zoomed(labels, shape, 0)
    shares = np.array([zoomed(1.0 * (labels == value), shape, order) for value in values])
    is_tied = np.take_along_axis(shares, np.searchsorted(values, nearest)[None], 0)[0] == shares.max(0)
    return np.where(is_tied, nearest, values[shares.argmax(0)])


def resized(voxels, shape, order, old, new, resize=zoomed):
    if voxels.shape[1:] == tuple(shape):
        return voxels
    spacing = next((each for each in (old, new) if max(each) > 3 * min(each)), (1, 1, 1))
    if list(spacing).count(max(spacing)) > 1:
        return np.array([resize(each.astype(float), shape, order) for each in voxels]).astype(voxels.dtype)
    axis = np.argmax(spacing)
    sections = np.moveaxis(voxels.astype(float), axis + 1, 1)
    flat = np.array([[resize(section, np.delete(shape, axis), order) for section in each] for each in sections])
    nearest = np.floor((np.arange(shape[axis]) + 0.5) * (flat.shape[1] / shape[axis]) - 0.5 + 0.5).astype(int)
    return np.moveaxis(flat[:, nearest], 1, axis + 1).astype(voxels.dtype)


def blended(image, network, patch, mirror_axes):
    short = np.maximum(np.subtract(patch, image.shape[1:]), 0)
    padded = np.pad(image, [(0, 0), *((each // 2, each - each // 2) for each in short)])
    bell = np.zeros(patch)
    bell[tuple(side // 2 for side in patch)] = 1
    bell = ndimage.gaussian_filter(bell, np.divide(patch, 8), mode="constant")
    bell = (10 * bell / bell.max()).astype("f4").astype("f2")
    bell[bell == 0] = bell[bell > 0].min()
    starts = [
        range(n) if side == 1 else np.linspace(0, n - side, ceil((n - side) / (side / 2)) + 1).round().astype(int)
        for n, side in zip(padded.shape[1:], patch, strict=True)
    ]
    flips = [each for count in range(4) for each in combinations(np.add(mirror_axes, 1), count)]
    sums, weights = None, np.zeros(padded.shape[1:], "f2")
    for start in product(*starts):
        place = tuple(map(slice, start, np.add(start, patch)))
        logits = sum(np.flip(network(np.flip(padded[:, *place], axes)), axes) for axes in flips) / len(flips)
        sums = np.zeros((len(logits), *weights.shape), "f2") if sums is None else sums
        sums[:, *place] += logits * bell
        weights[place] += bell
    return (sums / weights)[:, *map(slice, short // 2, short // 2 + image.shape[1:])]


def logits(image, spacing, networks, order, target, patch, mirror_axes, previous=None, values=()):
    """Return the float16 logits, NaN outside the crop. Channel 0 gets a masked z-score, and any others go to 0..1."""
    image, spacing = image.astype("f4").transpose(0, *np.add(order, 1)), np.take(spacing, order)
    mask = ndimage.binary_fill_holes(image.any(axis=0))
    (box,) = ndimage.find_objects(mask.astype(int))
    crop, mask = image[:, *box].copy(), mask[box]
    if previous is not None:
        previous = previous.transpose(order)[box].astype(int)
        mask |= previous > 0
    crop[0, mask] = (crop[0, mask] - crop[0, mask].mean()) / crop[0, mask].std()
    for channel in crop[1:]:
        channel[:] = (channel - channel.min()) / np.ptp(channel)
    target = [new or old for new, old in zip(target, spacing, strict=True)]
    shape = np.round(spacing / target * mask.shape).astype(int)
    seen = resized(crop, shape, 3, spacing, target)
    if previous is not None:
        labels = resized(np.where(mask, previous, -1)[None], shape, 1, spacing, target, winners)
        seen = np.concatenate([seen, *(labels == value for value in values)])
    mean = sum(blended(seen, network, patch, mirror_axes) for network in networks) / len(networks)
    result = np.full((len(mean), *image.shape[1:]), np.nan, "f2")
    result[:, *box] = resized(mean, mask.shape, 1, target, spacing)
    return result.transpose(0, *np.argsort(order) + 1)
