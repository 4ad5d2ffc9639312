"""Random changes to the look of a patch: its contrast, noise and sharpness, and empty space beside the specimen."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.random import Generator

from .box import Box


def change_intensities(rng: Generator, image: np.ndarray, names: Sequence[str], spacing: Sequence[float]) -> None:
    """Change the look of a normalised c,z,y,x image, in place. Strengths follow each channel's contrast."""
    for channel in image:
        some = channel.ravel()[::17]
        mean, deviation = some.mean(), some.std()
        if "blur" in names and rng.random() < 0.15:
            strength = rng.uniform(0.05, 0.3) * (min(spacing) / np.array(spacing)) ** 2
            _blur(channel, strength)
        if "gamma" in names and rng.random() < 0.3:
            _gamma(channel, np.exp(rng.uniform(-0.35, 0.35)))
        if "intensity" in names:
            channel *= np.exp(rng.uniform(-0.22, 0.22))
            channel += rng.uniform(-0.2, 0.2) * deviation
        if "noise" in names and rng.random() < 0.25:
            channel += _noise(rng, channel.shape) * float(rng.uniform(0, 0.25) * deviation)
        if "missing" in names and len(channel) > 2 and rng.random() < 0.1:
            section = channel[rng.integers(len(channel))][None]
            if rng.random() < 0.5:
                section[:] = mean
            else:
                for _ in range(rng.integers(2, 10)):
                    _blur(section, np.array([0, 0.3, 0.3]))
        if "fading" in names and rng.random() < 0.2:
            _fade(channel, np.exp(rng.uniform(-0.8, 0.55)))


def paste_empty_space(
    rng: Generator, image: np.ndarray, labels: np.ndarray, known: np.ndarray, where: Box, background: int
) -> None:
    """Sometimes replace one side of a patch by a black frame, resin or empty space, and label it as background.

    The c,z,y,x `labels` and the z,y,x `known` lie at the box `where` of the normalised c,z,y,x image. Resin lies on
    the far side of the background's grey value from the objects', so that it never looks like the inside of one.
    """
    if rng.random() >= 0.1:
        return
    angle, depth = rng.uniform(0, 2 * np.pi), rng.uniform(0.05, 0.35)

    def covered(box: Box) -> np.ndarray:
        y, x = (np.array(along) / side - 0.5 for along, side in zip(box.ranges[1:], image.shape[2:], strict=True))
        return np.add.outer(y * np.sin(angle), x * np.cos(angle)) > depth

    whole = Box.of(image.shape[1:])
    shared, outside = whole.intersect(where), covered(whole)
    is_known, is_object = (each[shared.relative_to(where).slices] for each in (known, labels[0] != background))
    objects, rest = is_known & is_object, is_known & ~is_object
    is_black = rng.random() < 0.6 or not (objects.any() and rest.any())
    for channel in image:
        if is_black:
            channel[:, outside] = -rng.uniform(1.5, 4)
            continue
        inner, usual = (channel[shared.slices][each].mean() for each in (objects, rest))
        noise = _noise(rng, channel.shape)[:, outside] * max(rng.uniform(-0.1, 0.4), 0)
        channel[:, outside] = usual + np.sign(usual - inner) * rng.uniform(0, 2) + noise
    labels[:, :, covered(where)] = background


def _blur(image: np.ndarray, strength: np.ndarray) -> None:
    """Blur an image in place, by one step of diffusion along each axis."""
    for axis in np.flatnonzero(strength > 0.02):
        view = np.moveaxis(image, axis, 0)
        flow = (view[1:] - view[:-1]) * float(strength[axis])
        view[:-1] += flow
        view[1:] -= flow


def _gamma(image: np.ndarray, exponent: float) -> None:
    """Bend the intensities between their extremes, and keep their mean."""
    low, span, mean = image.min(), np.ptp(image), image.mean()
    if span > 0:
        image[:] = np.exp(np.log((image - low) / span + 1e-3) * float(exponent)) * span
        image += mean - image.mean()


def _fade(image: np.ndarray, gain: float) -> None:
    """Dim or brighten an image in place, as depth or uneven lighting does: its darkest grey values stay as they are."""
    dark = np.quantile(image.ravel()[::37], 0.02)
    image -= dark
    image *= gain
    image += dark


def _noise(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Take a random stretch of a fixed table of normal numbers, which is many times cheaper than drawing them."""
    size = int(np.prod(shape))
    start = rng.integers(1 << 20)
    return _noise_table(size + (1 << 20))[start : start + size].reshape(shape)


@cache
def _noise_table(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(size, np.float32)
